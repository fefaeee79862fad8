"""Counting the experts that the router chose for each token, without the choices that no real token made."""

import math
from array import array
from dataclasses import dataclass, field

import numpy as np

from eplb.core import FormatError
from eplb.formats._limits import check_shape
from eplb.formats._trace import Trace, guessed_experts, name_layers, zero_load

TOKENS_PER_STEP = 256
MOST_IDS = 31  # for one token in one layer
_SHORTEST_WARM_UP = 8  # tokens


@dataclass
class _Stream:
    """The tokens of a run of layers, in the order of the file."""

    layers: int
    parts: "list[tuple[int, array[int]]]" = field(default_factory=list)  # k, and the ids of tokens with that k
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    lines: "array[int]" = field(default_factory=lambda: array("i"))

    def ids(self) -> np.ndarray:
        """`[tokens, layers, k]`, each choice in ascending order after its padding of -1."""
        widest = max(k for k, _ in self.parts)
        check_shape((len(self.lines), self.layers, widest))
        ids, start = np.full((len(self.lines), self.layers, widest), -1, np.int32), 0
        for k, values in self.parts:
            part = np.frombuffer(values, np.int32).reshape(-1, self.layers, k)
            ids[start : start + len(part), :, :k] = part
            start += len(part)
        ids.sort()
        return ids


class Routes:
    def __init__(self) -> None:
        self._streams: dict[int, _Stream] = {}  # by first layer

    def add(self, first_layer: int, ids: np.ndarray, step: int | None = None, line: int = 0) -> None:
        """`ids` is `[tokens, layers, k]`, where -1 pads. Either every call gives a `step`, or none does."""
        tokens, layers, k = ids.shape
        where = f"line {line}" if line else "it"
        if k > MOST_IDS:
            raise FormatError(
                f"it is ambiguous: {where} has {k} values a layer, which look like counts rather than top-k ids. "
                "Name counts `logical_count`."
            )
        if ids.min() < -1:
            raise FormatError(f"{where} has the negative id {ids.min()}. Only -1 may pad a list.")
        stream = self._streams.setdefault(first_layer, _Stream(layers))
        if not stream.parts or stream.parts[-1][0] != k:
            stream.parts.append((k, array("i")))
        stream.parts[-1][1].frombytes(ids.astype(np.int32).tobytes())
        stream.lines.extend([line] * tokens)
        if step is not None:
            stream.steps.extend([step] * tokens)

    def count(self, experts: int | None, tokens_per_step: int | None) -> Trace:
        size = tokens_per_step or TOKENS_PER_STEP
        kept, unrouted, total, missed, warm_up = [], [], 0, 0, 0
        for first, stream in self._streams.items():
            ids = stream.ids()
            filled = _filled(ids)
            ids[filled] = -1
            _refuse_repeats(ids, first, stream)
            dense = filled.all(0)
            unrouted += (first + np.flatnonzero(dense)).tolist()
            if dense.all():
                continue
            real = np.flatnonzero(~filled.all(1))
            total, missed = total + filled[:, ~dense].size, missed + int(filled[:, ~dense].sum())
            identical = _identical_runs(ids[real].reshape(len(real), -1))
            real, warm_up = real[~identical], max(warm_up, int(identical.sum()))
            steps = np.frombuffer(stream.steps, np.int64)[real] if stream.steps else np.arange(len(real)) // size
            kept.append((first, ids[real], steps))
        if not any((ids >= 0).any() for _, ids, _ in kept):
            raise FormatError(_nothing_left(warm_up, bool(unrouted)))
        layers = max(first + stream.layers for first, stream in self._streams.items())
        counts = _add_up(kept, layers, experts)

        left_out = []
        if missed:
            left_out.append(
                f"{missed:,} of {total:,} choices name only one expert over and over, which no router does. The engine "
                "did not capture them, and they were left out."
            )
        if warm_up:
            left_out.append(
                f"{warm_up:,} tokens come in long runs that all choose identical experts, as an engine's warm-up and "
                "padding tokens do. They were left out."
            )
        notes = [] if experts else [guessed_experts(counts.shape[2])]
        if tokens_per_step is None and not any(stream.steps for stream in self._streams.values()):
            notes.append(f"The file has no steps, so {size} tokens make one. Set --tokens-per-step to your batch size.")
        return Trace(
            counts, tuple(notes), unrouted=tuple(sorted(unrouted)), left_out=tuple(left_out), guessed=experts is None
        )


def _filled(ids: np.ndarray) -> np.ndarray:
    """`[tokens, layers]`: where the capture buffer still holds its filling, since no router picks an expert twice."""
    tokens, layers, k = ids.shape
    if k > 1:
        return (ids[..., 0] == ids[..., -1]) & (ids[..., 0] >= 0)
    # With one expert a token, a 0 may be real. A whole layer or a whole token of them is not.
    zero = ids[..., 0] == 0
    dense = zero.all(0) & (tokens > 1)
    return dense | (zero.all(1, keepdims=True) & (layers - dense.sum() >= _SHORTEST_WARM_UP))


def _refuse_repeats(ids: np.ndarray, first: int, stream: _Stream) -> None:
    repeated = (ids[..., 1:] == ids[..., :-1]) & (ids[..., 1:] >= 0)
    if repeated.any():
        token, layer, at = np.unravel_index(repeated.argmax(), repeated.shape)
        where = f"line {stream.lines[token]}" if stream.lines[token] else f"token {token}"
        raise FormatError(
            f"{where} chooses expert {ids[token, layer, at]} twice in {name_layers([int(first + layer)])}, which no "
            "router does. Give each token a list of its own, padded with -1; or, if these are counts, name them "
            "`logical_count`."
        )


def _identical_runs(choices: np.ndarray) -> np.ndarray:
    """`[tokens]`: those in a run of equal `choices` `[tokens, ids]` that is far longer than chance allows.

    With few experts and layers, real neighbours often choose alike, so the chance is taken from the shorter runs.
    """
    starts = np.flatnonzero(np.append(True, (choices[1:] != choices[:-1]).any(1)))
    lengths = np.diff(starts, append=len(choices))
    tokens = repeats = 0
    for length, runs in zip(*np.unique(lengths, return_counts=True), strict=True):
        chance = (repeats + 1) / (tokens + 2)
        if length >= max(_SHORTEST_WARM_UP, 3 * math.log(len(choices)) / -math.log(chance)):
            warm = lengths >= length
            if chance < 0.05:  # then even two in a row with a warm-up's choices are padding
                patterns = {choices[start].tobytes() for start in starts[warm]}
                warm[lengths > 1] = [choices[start].tobytes() in patterns for start in starts[lengths > 1]]
            return np.repeat(warm, lengths)
        tokens, repeats = tokens + length * runs, repeats + (length - 1) * runs
    return np.zeros(len(choices), bool)


def _nothing_left(warm_up: int, unrouted: bool) -> str:
    if warm_up:
        return "its tokens all choose identical experts, as an engine's warm-up does. Record it again under traffic."
    if unrouted:
        return (
            "every token names only one expert over and over, which no router does: the capture failed and left its "
            "buffer as it was. Check that the engine captures routed experts with your MoE kernel, and record again."
        )
    return "it holds no expert ids. Record it again under traffic."


def _add_up(streams: list[tuple[int, np.ndarray, np.ndarray]], layers: int, experts: int | None) -> np.ndarray:
    """`streams` are (first layer, ids `[tokens, layers, k]`, each token's step)."""
    distinct = np.unique(np.concatenate([steps for _, _, steps in streams]))
    largest = max(int(ids.max(initial=0)) for _, ids, _ in streams)
    counts = zero_load(len(distinct), layers, largest, experts, named=sum(ids.size for _, ids, _ in streams))
    for first, ids, steps in streams:
        rows = np.searchsorted(distinct, steps)[:, None] * layers
        for layer in range(ids.shape[1]):
            chosen = ids[:, layer]
            np.add.at(counts.reshape(-1), ((rows + first + layer) * counts.shape[2] + chosen)[chosen >= 0], 1.0)
    return counts
