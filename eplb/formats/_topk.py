"""JSON Lines of the experts that the router chose for each token."""

from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from eplb.core import FormatError
from eplb.formats._source import MAX_COUNTS, as_count, as_ids
from eplb.formats._trace import Trace, guessed_experts, zero_load

ID_KEYS = ("topk_ids", "top_k_ids", "topk", "routed_experts", "expert_ids", "experts", "layers")
TOKENS_PER_STEP = 256

_TOO_MANY = 32  # ids for one token
_PACK = MAX_COUNTS + 1


def ids_key(record: Mapping[str, Any]) -> str | None:
    return next((key for key in ID_KEYS if isinstance(record.get(key), list)), None)


def read_topk(records: Iterable[tuple[int, Any]], experts: int | None, tokens_per_step: int | None) -> Trace:
    """`records` are (line, object). An object holds one token, `[layers, k]`, or several, `[tokens, layers, k]`.

    With a `layer` key it holds that layer alone, as `[k]` or `[tokens, k]`.
    """
    size = tokens_per_step or TOKENS_PER_STEP
    chosen: dict[int, array[int]] = {}  # by step: layer and expert, packed in one number
    seen: Counter[int] = Counter()  # tokens so far, by first layer
    form = None
    for line, record in records:
        key = ids_key(record) if isinstance(record, dict) else None
        if key is None:
            if isinstance(record, dict) and form is None:  # a heading, as some tracers write
                if experts is None and "num_experts" in record:
                    experts = as_count(record["num_experts"], "num_experts")
                continue
            raise FormatError(
                f'line {line} is ambiguous or holds no ids. Expected an object such as {{"layers": [[3, 7], [0, 5]]}}, '
                "with the chosen experts of each layer."
            )
        first, ids = _ids(record, key, line)
        step = _number(record, line, "step", "iteration", "forward_pass_id")
        form = form or (ids.shape[1], step is None)
        if form != (ids.shape[1], step is None):
            raise FormatError(f"it is ragged: line {line} has other layers or keys than the lines before it.")
        packed = (first + np.arange(ids.shape[1])[:, None]) * _PACK + ids
        for token, real in zip(packed, ids >= 0, strict=True):
            chosen.setdefault(seen[first] // size if step is None else step, array("q")).frombytes(
                token[real].tobytes()
            )
            seen[first] += 1
    if form is None or not any(chosen.values()):
        raise FormatError(f"it holds no expert ids. Expected one of the keys {', '.join(ID_KEYS)} in each line.")
    counts = _count([np.frombuffer(chosen[step], np.int64) for step in sorted(chosen)], experts)
    notes = [] if experts else [guessed_experts(counts.shape[2])]
    if form[1] and tokens_per_step is None:
        notes.append(f"The file has no steps, so {size} tokens make one. Set --tokens-per-step to your batch size.")
    return Trace(counts, tuple(notes))


def _number(record: Mapping[str, Any], line: int, *keys: str) -> int | None:
    return next((as_count(record[key], f"{key} in line {line}", least=0) for key in keys if key in record), None)


def _ids(record: Mapping[str, Any], key: str, line: int) -> tuple[int, np.ndarray]:
    """The first layer, and ids `[tokens, layers, k]`."""
    layer = _number(record, line, "layer", "layer_id", "layer_idx")
    rows = record[key]
    first = layer or 0
    while layer is None and first < len(rows) - 1 and rows[first] in ([], None):  # dense layers
        first += 1
    ids = as_ids(rows if layer is not None else rows[first:], f"{key} in line {line}")
    if layer is not None and ids.ndim:
        ids = ids[..., None, :]
    if ids.ndim not in (2, 3) or not ids.size:
        raise FormatError(f"{key} in line {line} has shape {ids.shape}. Expected a list of ids for each layer.")
    if ids.shape[-1] >= _TOO_MANY:
        raise FormatError(
            f"it is ambiguous: {key} in line {line} has {ids.shape[-1]} values a layer, which look like counts "
            "rather than top-k ids. Name counts `logical_count`."
        )
    if ids.min() < -1:
        raise FormatError(f"line {line} has the negative id {ids.min()}. Only -1 may pad a list.")
    return first, ids.reshape(-1, *ids.shape[-2:])


def _count(steps: list[np.ndarray], experts: int | None) -> np.ndarray:
    layers = 1 + max(int(step.max(initial=0)) for step in steps) // _PACK
    largest = max(int((step % _PACK).max(initial=0)) for step in steps)
    counts = zero_load(len(steps), layers, largest, experts)
    for row, step in zip(counts, steps, strict=True):
        np.add.at(row, np.divmod(step, _PACK), 1)
    return counts
