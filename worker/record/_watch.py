"""Noticing within a few steps that this rank's traffic has shifted. No torch."""

import numpy as np

from eplb.wire import LARGE_STEP

WATCHED_STEPS = 8
_WATCHED_LAYERS = 8  # a shift shows in all of them
_LEAST_SHIFT = 0.01  # squared distance; about a fifth more or less for every expert
_UNUSUAL = 3.0  # times the distance that this traffic usually covers between two looks
_NEW_WEIGHT = 0.25


def _roots(rows: np.ndarray) -> np.ndarray:
    """The square root of each expert's share. Counting noise is then the same for busy and for quiet experts."""
    counts = rows.sum(0, dtype=rows.dtype).astype(np.float32)
    counts /= np.maximum(counts.sum(-1, keepdims=True), 1)
    return np.sqrt(counts, out=counts)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.square(one - other).sum()) / len(one)


class ShiftWatch:
    """A shift is when both halves of the last steps are alike, and unlike the steps before them."""

    def __init__(self) -> None:
        self._before: np.ndarray | None = None
        self._usual = 0.0

    def sees_shift(self, rows: np.ndarray, tokens: np.ndarray) -> bool:
        busy = tokens > 0
        if 2 * busy.sum() < WATCHED_STEPS:
            return False
        ordinary = busy & (tokens <= LARGE_STEP * np.sort(tokens[busy])[busy.sum() // 2])
        rows = rows[:, :: -(-rows.shape[1] // _WATCHED_LAYERS)]
        first, second = map(_roots, np.array_split(rows if ordinary.all() else rows[ordinary], 2))
        before, now = self._before, (first + second) / 2
        if before is None:
            self._before = now
            return False
        noise = _distance(first, second)  # of two halves, so half of it is in each distance from `before`
        shift = max(min(_distance(first, before), _distance(second, before)) - noise / 2, 0.0)
        seen = shift > max(_LEAST_SHIFT, noise, _UNUSUAL * self._usual)
        self._before = now if seen else before + _NEW_WEIGHT * (now - before)
        self._usual += _NEW_WEIGHT * (shift - self._usual)
        return seen
