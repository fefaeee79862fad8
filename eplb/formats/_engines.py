"""Each engine's placement file, as its loader demands it."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from eplb.core import FormatError
from eplb.formats._limits import check_shape
from eplb.formats._source import as_count, as_ids, check_version


@dataclass(frozen=True, eq=False)
class Placement:
    layout: np.ndarray  # [MoE layers, ranks, slots]; -1 is an empty slot, which only omni and eplb have
    layer_ids: tuple[int, ...] | None = None  # each layer's position in the model, where the file says
    format: str = "eplb"  # that it was read from
    notes: tuple[str, ...] = ()  # what had to be assumed
    drafts: int = 0  # how many of the last layers are a draft (MTP) model's, where the file says
    runner_v2: bool = False  # which of its two files vllm-ascend's is

    @property
    def experts(self) -> int:
        return int(self.layout.max()) + 1

    @property
    def positions(self) -> tuple[int, ...]:
        return self.layer_ids or tuple(range(len(self.layout)))


def decode_sglang(document: Mapping[str, Any]) -> np.ndarray:
    rows = as_ids(document["physical_to_logical_map"], "physical_to_logical_map")
    if rows.ndim != 2:
        raise FormatError(f"physical_to_logical_map has shape {rows.shape}; expected [layers, slots].")
    return rows[:, None]


def filler_row(slots: int, experts: int) -> np.ndarray:
    """SGLang's own start layout. It wants a valid row even for a dense layer."""
    return np.arange(slots) % experts


def encode_sglang(placement: Placement, model_layers: int, as_tensor: bool) -> bytes:
    layout, positions = placement.layout, placement.positions
    layers = max(positions[-1] + 1, model_layers)
    check_shape((layers, layout[0].size))
    rows = np.tile(filler_row(layout[0].size, placement.experts), (layers, 1))
    rows[list(positions)] = layout.reshape(len(layout), -1)
    # SGLang passes every key on as an argument, so this must be the only one.
    if not as_tensor:
        return ('{"physical_to_logical_map": [\n' + ",\n".join(map(json.dumps, rows.tolist())) + "\n]}\n").encode()
    import torch

    file = io.BytesIO()
    torch.save({"physical_to_logical_map": torch.from_numpy(rows)}, file)
    return file.getvalue()


def decode_ascend(document: Mapping[str, Any]) -> np.ndarray:
    try:
        # By position, as the engine reads it: it ignores layer_id and device_id.
        layers = [[device["device_expert"] for device in layer["device_list"]] for layer in document["layer_list"]]
    except (KeyError, TypeError, IndexError) as error:
        raise FormatError("each entry of layer_list needs a device_list, and each device a device_expert.") from error
    count = as_count(document.get("moe_layer_count"), "moe_layer_count")
    if count != len(layers):
        raise FormatError(f"it is ambiguous: moe_layer_count is {count}, but layer_list has {len(layers)} entries.")
    return as_ids(layers, "device_expert")


def encode_ascend(placement: Placement) -> bytes:
    layers = [
        {
            "layer_id": layer,
            "device_count": len(ranks),
            "device_list": [{"device_id": rank, "device_expert": experts} for rank, experts in enumerate(ranks)],
        }
        for layer, ranks in enumerate(placement.layout.tolist())
    ]
    body = ",\n".join(map(json.dumps, layers))
    return f'{{"moe_layer_count": {len(layers)}, "layer_list": [\n{body}\n]}}\n'.encode()


def decode_ascend_v2(document: Mapping[str, Any]) -> Placement:
    check_version(document, 1)
    ranks = as_count(document.get("ep_size"), "ep_size")
    target = _ascend_model(document, "target", ranks)
    draft = _ascend_model(document, "draft", ranks) if "draft" in document else target[:0]
    if len(draft) and (draft.shape[2], draft.max()) != (target.shape[2], target.max()):
        note = "Left out the draft model's layers, whose experts or slots differ from the model's."
        return Placement(target, format="vllm-ascend", notes=(note,), runner_v2=True)
    return Placement(np.concatenate([target, draft]), format="vllm-ascend", drafts=len(draft), runner_v2=True)


def _ascend_model(document: Mapping[str, Any], role: str, ranks: int) -> np.ndarray:
    entry = document.get(role)
    if not isinstance(entry, dict) or "physical_to_logical_map" not in entry:
        raise FormatError(f"it needs a {role} with a physical_to_logical_map.")
    experts = as_count(entry.get("num_logical_experts"), f"{role}.num_logical_experts")
    slots = experts + as_count(entry.get("num_redundant_experts"), f"{role}.num_redundant_experts", least=0)
    rows = decode_sglang(entry)
    if not rows.size or (rows.shape[2], rows.max() + 1) != (slots, experts):
        raise FormatError(
            f"it is ambiguous: {role} states {experts} experts in {slots} slots, but its rows have "
            f"{rows.max(initial=-1) + 1} in {rows.shape[2]}."
        )
    if slots % ranks:
        raise FormatError(f"the {slots} slots of {role} do not divide among its ep_size of {ranks}.")
    return rows.reshape(len(rows), ranks, -1)


def encode_ascend_v2(placement: Placement) -> bytes:
    def entry(layers: np.ndarray) -> str:
        counts = f'"num_logical_experts": {experts}, "num_redundant_experts": {layers[0].size - experts}'
        rows = ",\n".join(map(json.dumps, layers.reshape(len(layers), -1).tolist()))
        return f'{{{counts}, "physical_to_logical_map": [\n{rows}\n]}}'

    layout, experts = placement.layout, placement.experts
    own = len(layout) - placement.drafts
    # Its reader refuses any other key.
    draft = f',\n"draft": {entry(layout[own:])}' if placement.drafts else ""
    return f'{{"version": 1, "ep_size": {layout.shape[1]},\n"target": {entry(layout[:own])}{draft}}}\n'.encode()


def trtllm_section(document: Any) -> Mapping[str, Any] | None:
    """The balancer's keys, which may stand inside a whole file of LLM options."""
    for key in ("moe_config", "load_balancer"):
        document = document.get(key, document) if isinstance(document, dict) else None
    found = isinstance(document, dict) and document.keys() & {"num_slots", "initial_global_assignments"}
    return document if found else None


def decode_trtllm(section: Mapping[str, Any]) -> tuple[np.ndarray, tuple[int, ...]]:
    assignments = section.get("initial_global_assignments")
    if not assignments or not isinstance(assignments, dict):
        raise FormatError("it has no initial_global_assignments, so it holds no placement.")
    slots = as_count(section.get("num_slots"), "num_slots")
    check_shape((len(assignments), slots))
    rows = {}
    for key, row in assignments.items():
        layer = as_count(key, f"the layer number {key!r}", least=0)
        if not isinstance(row, list) or len(row) != slots or any(isinstance(item, list | dict) for item in row):
            raise FormatError(f"it is ragged or truncated: layer {layer} is not a list of num_slots ({slots}) ids.")
        if layer in rows:
            raise FormatError(f"it is ambiguous: layer {layer} appears twice. Keep one.")
        rows[layer] = as_ids(row, f"layer {layer}")
    layer_ids = tuple(sorted(rows))
    return np.stack([rows[layer] for layer in layer_ids])[:, None], layer_ids


def encode_trtllm(placement: Placement) -> bytes:
    rows = placement.layout.reshape(len(placement.layout), -1).tolist()
    # Its config class refuses any other key.
    lines = [f"num_slots: {len(rows[0])}", "layer_updates_per_iter: 0", "initial_global_assignments:"]
    lines += [f"  {layer}: {row}" for layer, row in zip(placement.positions, rows, strict=True)]
    return "\n".join([*lines, ""]).encode()


def is_omni(content: Any) -> bool:
    """A 0/1 array `[ranks, layers, experts]`."""
    return (
        isinstance(content, np.ndarray)
        and content.ndim == 3
        and content.size > 0
        and content.dtype.kind in "biuf"
        and bool(((content == 0) | (content == 1)).all())
    )


def decode_omni(pattern: np.ndarray) -> np.ndarray:
    held = pattern.astype(bool).transpose(1, 0, 2)
    if not held.any(1).all():
        layer, expert = np.argwhere(~held.any(1))[0]
        raise FormatError(f"it has no slot for expert {expert} of layer {layer}.")
    counts = held.sum(-1)
    layout = np.full((*counts.shape, counts.max()), -1)
    layout[np.arange(counts.max()) < counts[..., None]] = held.nonzero()[2]
    return layout


def encode_omni(placement: Placement) -> bytes:
    layers, ranks, _ = placement.layout.shape
    check_shape((ranks, layers, placement.experts))
    pattern = np.zeros((ranks, layers, placement.experts), np.int32)
    layer, rank, slot = np.nonzero(placement.layout >= 0)
    pattern[rank, layer, placement.layout[layer, rank, slot]] = 1
    file = io.BytesIO()
    np.save(file, pattern)
    return file.getvalue()
