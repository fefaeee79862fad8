"""What SGLang's recorder and TensorRT-LLM's statistics write."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from eplb.core import FormatError
from eplb.formats._source import as_count, as_counts, as_ids, check_bytes, check_shape, read_object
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
    check_shape((len(records), layers, max(experts, expert_of_slot.shape[1])))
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
    """TensorRT-LLM's folder: a count vector for each rank, iteration and layer."""
    files = {int(match[1]): file for file in folder.iterdir() if (match := _RANK_FILE.fullmatch(file.name))}
    if not files:
        raise FormatError("it has no rank<N>.safetensors. Older TensorRT-LLM wrote pickles, which eplb never loads.")
    if missing := sorted(set(range(len(files))) - files.keys()):
        raise FormatError(f"rank{missing[0]}.safetensors is missing. Copy every rank's file into the folder.")
    if not (folder / "meta_info.json").exists():
        raise FormatError("meta_info.json is missing. Copy it from the machine of rank 0.")
    experts = as_count(read_object(folder / "meta_info.json").get("num_experts"), "num_experts in meta_info.json")
    names, total = _vectors(files[0], experts)
    for rank in range(1, len(files)):
        others, vectors = _vectors(files[rank], experts)
        if others != names:
            raise FormatError(f"it is ragged: {files[rank].name} has other iterations or layers than {files[0].name}.")
        total += vectors
    iterations, layers = np.array(names).T
    distinct, steps = np.unique(iterations, return_inverse=True)
    counts = zero_load(len(distinct), layers.max() + 1, experts - 1)
    counts[steps, layers] = total
    return Trace(counts)


def _vectors(file: Path, experts: int) -> tuple[list[tuple[int, int]], np.ndarray]:
    """The (iteration, layer) of each vector, in order, and the vectors."""
    from safetensors import SafetensorError
    from safetensors.numpy import load

    check_bytes(file.stat().st_size)
    try:
        tensors = load(file.read_bytes())
    except (SafetensorError, KeyError, TypeError) as error:
        raise FormatError(f"{file.name} is truncated or damaged ({error}). Copy it again.") from error
    vectors = {(int(m[1]), int(m[2])): vector for key, vector in tensors.items() if (m := _VECTOR_KEY.fullmatch(key))}
    if not vectors or any(vector.shape != (experts,) for vector in vectors.values()):
        raise FormatError(f"{file.name} does not hold a vector of {experts} counts for each <iteration>_<layer>.")
    names = sorted(vectors)
    return names, as_counts(np.stack([vectors[name] for name in names]), file.name)[0].astype(np.float64)
