"""JSON Lines of the experts that the router chose for each token, and the responses in which engines return them."""

import base64
import binascii
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from eplb.core import FormatError
from eplb.formats._routes import Routes
from eplb.formats._source import NPY_MARK, as_count, as_ids, parse_npy
from eplb.formats._trace import Trace

ID_KEYS = (
    "topk_ids", "top_k_ids", "topk", "routed_experts", "prompt_routed_experts", "selected_experts", "expert_ids",
    "experts", "layers",
)  # fmt: skip
_RETURNED = ("prompt_routed_experts", "routed_experts")


def holds_ids(record: Any) -> bool:
    return next(_id_lists(record), None) is not None


def read_topk(records: Iterable[tuple[int, Any]], experts: int | None, tokens_per_step: int | None) -> Trace:
    """`records` are (line, object). An object holds one token, `[layers, k]`, or several, `[tokens, layers, k]`.

    With a `layer` key it holds that layer alone, as `[k]` or `[tokens, k]`.
    """
    routes, form = Routes(), None
    for line, record in records:
        if not (lists := list(_id_lists(record))):
            if isinstance(record, dict) and (form is None or "choices" in record or record.get("type") == "meta"):
                # A heading, as some tracers write, or a response to a request that never ran.
                if experts is None and "num_experts" in record:
                    experts = as_count(record["num_experts"], "num_experts")
                continue
            raise FormatError(
                f'line {line} is ambiguous or holds no ids. Expected an object such as {{"layers": [[3, 7], [0, 5]]}}, '
                "with the chosen experts of each layer."
            )
        layer = _number(record, line, "layer", "layer_id", "layer_idx")
        step = _number(record, line, "step", "iteration", "forward_pass_id")
        for key, rows in lists:
            first, ids = _ids(rows, layer, f"{key} in line {line}")
            form = form or (ids.shape[1], step is None)
            if form != (ids.shape[1], step is None):
                raise FormatError(f"it is ragged: line {line} has other layers or keys than the lines before it.")
            routes.add(first, ids, step, line)
    if form is None:
        raise FormatError(f"it holds no expert ids. Expected one of the keys {', '.join(ID_KEYS)} in each line.")
    return routes.count(experts, tokens_per_step)


def _id_lists(record: Any) -> Iterator[tuple[str, Any]]:
    """The keys of a record that hold ids, with their values."""
    if not isinstance(record, dict):
        return
    choices = record.get("choices")
    parts = [record, record.get("meta_info"), *(choices if isinstance(choices, list) else [])]
    returned = [
        (key, part[key])
        for part in parts
        if isinstance(part, dict)
        for key in _RETURNED
        if isinstance(part.get(key), list | str | np.ndarray) and _is_filled(part[key])
    ]
    yield from returned or [(key, record[key]) for key in ID_KEYS if isinstance(record.get(key), list)][:1]


def _is_filled(value: Any) -> bool:
    return bool(value.ndim and value.size) if isinstance(value, np.ndarray) else value not in ([], "", None)


def _number(record: Mapping[str, Any], line: int, *keys: str) -> int | None:
    return next((as_count(record[key], f"{key} in line {line}", least=0) for key in keys if key in record), None)


def _ids(rows: Any, layer: int | None, name: str) -> tuple[int, np.ndarray]:
    """The first layer, and ids `[tokens, layers, k]`."""
    first = layer or 0
    if isinstance(rows, str):
        rows = _decode(rows, name)
    elif layer is None:
        while first < len(rows) - 1 and not _is_filled(rows[first]):  # dense layers
            first += 1
        rows = rows[first:]
    ids = as_ids(rows, name)
    if layer is not None and ids.ndim:
        ids = ids[..., None, :]
    if ids.ndim not in (2, 3) or not ids.size:
        raise FormatError(f"{name} has shape {ids.shape}. Expected a list of ids for each layer.")
    return first, ids.reshape(-1, *ids.shape[-2:])


def _decode(text: str, name: str) -> np.ndarray:
    """vLLM returns the bytes of an .npy file in base64."""
    try:
        data = base64.b64decode(text, validate=True)
    except (binascii.Error, ValueError) as error:
        raise FormatError(f"{name} is text but not base64. Save the response as the engine sent it.") from error
    if not data.startswith(NPY_MARK):
        raise FormatError(
            f"{name} is encoded without its shape, as SGLang sends it. Decode it as int32, reshape it to "
            "[tokens, layers, top-k] and save it with numpy.save."
        )
    return parse_npy(data)
