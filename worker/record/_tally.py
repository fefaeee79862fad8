"""One window's steps, reduced on the host to what a report carries. No torch."""

from typing import Any

import numpy as np

from eplb.wire import LARGE_STEP, PHASES

_SAMPLES = 8
_MOST_RARE = 8
_MOST_DESCRIBED = 1 << 16  # steps; a longer window has only its total and its samples
_IDLE_GAP = 3  # times a quick step's time
_PREFILL = 1 + PHASES.index("prefill")


def sample_positions(seed: list[int], interval: int) -> np.ndarray:
    """One step at random from each eighth of the window, so that no position is favoured. Alike on all ranks."""
    samples = min(_SAMPLES, interval)
    edges = np.arange(samples + 1) * interval // samples
    return np.random.default_rng(seed).integers(edges[:-1], edges[1:])


def busy_seconds(seconds: list[float]) -> float:
    """The mean time between steps, less those that waited for a request. Up to three quarters of them may have."""
    if not seconds:
        return 0.0
    ordered = np.sort(seconds)
    return float(ordered[ordered <= _IDLE_GAP * ordered[(len(ordered) - 1) // 4]].mean())


def step_tokens(rows: np.ndarray, total: np.ndarray) -> np.ndarray:
    """`[steps]`. Every layer sees a step's tokens, so reading the busiest is enough."""
    layers = total.sum(-1)
    return rows[:, layers.argmax()].sum(-1) * (layers.sum() / max(layers.max(), 1))


def _narrow(counts: np.ndarray) -> np.ndarray:
    # Most counts fit a byte or two, and reports are the bulk of the scheduler's traffic.
    return counts.astype(np.min_scalar_type(counts.max(initial=0)))


class StepTally:
    def __init__(self, index: int, shape: tuple[int, int], sampled: np.ndarray) -> None:
        self.index, self._sampled = index, sampled
        self.end = 0
        self._steps = 0
        self._total = np.zeros(shape, np.int64)
        self._samples = np.zeros((len(sampled), *shape), np.int32)
        self._tokens: list[float] = []
        self._phases: list[int] = []
        self._least = np.inf  # tokens of a busy step
        self._largest: dict[int, np.ndarray] = {}

    def add(self, start: int, rows: np.ndarray, phases: list[int], counted: int) -> np.ndarray:
        """Take in the steps from position `start` on, and return their tokens. `rows` is not kept."""
        # Summing in 64 bits takes three times as long, and no block has 2 billion tokens for one expert.
        total = rows.sum(0, dtype=rows.dtype)
        tokens = step_tokens(rows, total)
        self._total += total
        self._steps += counted
        self.end = start + len(rows)
        inside = (start <= self._sampled) & (self._sampled < self.end)
        self._samples[inside] = rows[self._sampled[inside] - start]
        if self.end <= _MOST_DESCRIBED:
            lost = [0] * (start - len(self._tokens))
            self._tokens += lost + tokens.tolist()
            self._phases += lost + phases
            self._keep_largest(start, rows)
        return tokens

    def _keep_largest(self, start: int, rows: np.ndarray) -> None:
        # Which are rare is known only at the window's end, when the rows are gone.
        tokens, prefill = np.array(self._tokens[start:]), np.equal(self._phases[start:], _PREFILL)
        self._least = tokens.min(initial=self._least, where=tokens > 0)
        candidates = start + np.flatnonzero((tokens > LARGE_STEP * self._least) | (prefill & (tokens > 0)))
        new = sorted({*candidates.tolist()} - {*self._sampled.tolist()})
        kept = sorted([*self._largest, *new], key=lambda at: (self._phases[at] != _PREFILL, -self._tokens[at]))
        self._largest = {
            at: self._largest[at] if at in self._largest else rows[at - start].copy() for at in kept[:_MOST_RARE]
        }

    def fields(self) -> dict[str, Any]:
        """The fields of a `Report` that describe the steps."""
        reached = self._sampled < self.end
        counts = {"window": self.index, "end": self.end, "steps": self._steps, "total": _narrow(self._total)}
        counts["samples"] = _narrow(self._samples[reached])
        if self.end > _MOST_DESCRIBED:
            return counts
        tokens, phases = np.array(self._tokens, np.float32), np.array(self._phases, np.uint8)
        usual = np.median(tokens[tokens > 0]) if tokens.any() else 0
        prefill = (phases == _PREFILL) & (tokens > 0)
        few_prefills = prefill & (prefill.sum() <= _MOST_RARE)
        rare = [at for at in sorted(self._largest) if tokens[at] > LARGE_STEP * usual or few_prefills[at]]
        return counts | {
            "step_tokens": tokens,
            "step_phases": phases,
            "sample_steps": self._sampled[reached],
            "rare": _narrow(np.array([self._largest[at] for at in rare], np.int32)),
            "rare_steps": np.array(rare, np.int64),
        }
