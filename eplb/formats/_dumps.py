"""What SGLang's recorder and TensorRT-LLM's statistics write."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from eplb.core import FormatError
from eplb.formats._engines import Placement
from eplb.formats._limits import check_bytes, check_shape
from eplb.formats._source import as_count, as_counts, as_ids, read_object
from eplb.formats._trace import Trace, add_by_pass, zero_load

_RANK_FILE = re.compile(r"rank(\d+)\.safetensors")
_VECTOR_KEY = re.compile(r"(\d{1,18})_(\d{1,6})")


def read_ring(logical_count: Any) -> Trace:
    """SGLang's `logical_count`: totals, or a ring of steps whose unused rows are zero."""
    counts = as_counts(logical_count, "logical_count")
    used = np.flatnonzero(counts.any(axis=(1, 2)))
    gaps = np.flatnonzero(np.diff(used) > 2)
    # The recorder empties its ring but keeps its place, so a recording can run off the end and go on at the start.
    if len(gaps) == 1 and used[0] == 0 and used[-1] == len(counts) - 1:
        used = np.roll(used, -gaps[0] - 1)
    full = len(used) == len(counts) > 1
    note = "If SGLang's ring wrapped, the steps jump back in time once. A buffer size of -1 keeps them in order."
    return Trace(counts[used] if len(used) else counts, (note,) if full else ())


def read_passes(dump: Mapping[str, Any]) -> Trace:
    """One rank's `per_pass` or `per_token` dump, which counts tokens per slot."""
    expert_of_slot = as_ids(dump.get("last_physical_to_logical_map"), "last_physical_to_logical_map")
    records = dump["records"]
    if expert_of_slot.ndim != 2 or not expert_of_slot.size or expert_of_slot.min() < 0:
        raise FormatError("last_physical_to_logical_map is not [layers, slots] of expert ids.")
    if not records or not all(isinstance(record, dict) for record in records):
        raise FormatError("it holds no records. Send requests between starting the recorder and dumping it.")
    layers, experts = len(expert_of_slot), int(expert_of_slot.max()) + 1
    if experts > expert_of_slot.shape[1]:
        raise FormatError(f"last_physical_to_logical_map names expert {experts - 1}, but has too few slots for it.")
    if any(record.get("global_physical_count") is None for record in records):
        raise FormatError("a record has no global_physical_count. Record it again in per_pass or per_token mode.")
    check_shape((len(records), *expert_of_slot.shape))
    keys = (expert_of_slot + experts * np.arange(layers)[:, None]).ravel()
    counts = np.zeros((len(records), layers * experts))
    for row, record in zip(counts, records, strict=True):
        per_slot = as_counts(record.get("global_physical_count"), "global_physical_count")
        if per_slot.shape != (1, *expert_of_slot.shape):
            raise FormatError(f"it is ragged: a record has shape {per_slot.shape[1:]}, its map {expert_of_slot.shape}.")
        row[:] = np.bincount(keys, per_slot.ravel(), len(row))
    pass_ids = np.array([as_count(record.get("forward_pass_id"), "forward_pass_id", least=0) for record in records])
    counts, pass_ids = add_by_pass(counts.reshape(-1, layers, experts), pass_ids)
    return Trace(counts, ("This dump holds one rank's share. Give every rank's file, or their folder.",), pass_ids)


def read_statistics(folder: Path) -> Trace:
    """TensorRT-LLM's folder: a count vector for each rank, iteration and layer. Pipeline stages differ in layers."""
    files = {int(match[1]): file for file in folder.iterdir() if (match := _RANK_FILE.fullmatch(file.name))}
    if not files:
        raise FormatError("it has no rank<N>.safetensors. Older TensorRT-LLM wrote pickles, which eplb never loads.")
    if missing := sorted(set(range(len(files))) - files.keys()):
        raise FormatError(f"rank{missing[0]}.safetensors is missing. Copy every rank's file into the folder.")
    if not (folder / "meta_info.json").exists():
        raise FormatError("meta_info.json is missing. Copy it from the machine of rank 0.")
    experts = as_count(read_object(folder / "meta_info.json").get("num_experts"), "num_experts in meta_info.json")
    total: dict[tuple[int, int], np.ndarray] = {}
    common: set[int] = set()
    for rank in range(len(files)):
        vectors = _vectors(files[rank], experts)
        # Longer vectors count slots. All must be as long as the first.
        experts = len(next(iter((total or vectors).values())))
        if any(len(vector) != experts for vector in vectors.values()):
            raise FormatError(f"it is ragged: {files[rank].name} has vectors of another length than {experts}.")
        iterations = {iteration for iteration, _ in vectors}
        common = common & iterations if rank else iterations
        if not common:
            raise FormatError(f"{files[rank].name} has other iterations than {files[0].name}. Give files of one run.")
        for name, vector in vectors.items():
            total[name] = total.get(name, 0) + vector
    step_of = {iteration: step for step, iteration in enumerate(sorted(common))}
    layers = 1 + max(layer for _, layer in total)
    counts = zero_load(len(common), layers, experts - 1, named=len(total) * experts)
    for (iteration, layer), vector in total.items():
        if iteration in common:
            counts[step_of[iteration], layer] = vector
    partial = len({iteration for iteration, _ in total} - common)
    note = f"{partial:,} iterations are missing from some ranks' files, and were left out."
    return Trace(counts, left_out=(note,) if partial else (), may_count_slots=True)


def fold_slots(trace: Trace, experts: int | None, in_use: Placement | None) -> Trace:
    """TensorRT-LLM's statistics by expert. With its balancer on they count slots, and nothing in them says so."""
    steps, layers, width = trace.counts.shape
    if in_use is None or not in_use.layout[0].size == width > in_use.experts or in_use.layout.min() < 0:
        if experts is not None and width > experts:
            raise FormatError(
                f"it has {width} counts a layer for {experts} experts, so it counts slots: TensorRT-LLM's balancer was "
                "on. Record it with the balancer off, or give `eplb plan` the static placement in use as --current."
            )
        note = (
            f"These statistics were read as {width} experts, recorded with the balancer off. While it is on, "
            "TensorRT-LLM counts slots instead, and the plan would be wrong. --model detects spare slots."
        )
        return trace if experts and in_use is None else replace(trace, notes=(*trace.notes, note))
    busy = np.flatnonzero(trace.counts.any(axis=(0, 2))).tolist()
    rows = dict(zip(in_use.layer_ids or busy, in_use.layout, strict=False))
    if missing := [layer for layer in busy if layer not in rows]:
        raise FormatError(f"it counts slots in layer {missing[0]}, for which the placement in use has no row.")
    counts = np.zeros((steps, layers, in_use.experts))
    for layer in busy:
        np.add.at(counts[:, layer].T, rows[layer].ravel(), trace.counts[:, layer].T)
    note = (
        "These statistics were read as counts of the slots of --current, which holds only if the engine ran with that "
        "placement and layer_updates_per_iter was 0."
    )
    return replace(trace, counts=counts, notes=(*trace.notes, note))


def _vectors(file: Path, experts: int) -> dict[tuple[int, int], np.ndarray]:
    """By iteration and layer."""
    from safetensors import SafetensorError
    from safetensors.numpy import load

    check_bytes(file.stat().st_size)
    try:
        tensors = load(file.read_bytes())
    except (SafetensorError, KeyError, TypeError) as error:
        raise FormatError(f"{file.name} is truncated or damaged ({error}). Copy it again.") from error
    vectors = {(int(m[1]), int(m[2])): vector for key, vector in tensors.items() if (m := _VECTOR_KEY.fullmatch(key))}
    if not vectors or any(vector.ndim != 1 or len(vector) < experts for vector in vectors.values()):
        raise FormatError(f"{file.name} does not hold a vector of {experts} counts for each <iteration>_<layer>.")
    return {name: as_counts(vector[None], file.name)[0, 0].astype(np.float64) for name, vector in vectors.items()}
