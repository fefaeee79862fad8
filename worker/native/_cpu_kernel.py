"""Static counting and routing on the CPU in compiled loops. One torch call would cost as much as all of it.

Each function declines a call that it does not serve, and so leaves it to plain torch and its error messages.
"""

import numpy as np
import torch

from eplb.planner import kernel
from eplb.worker.native._call import TableShape, Tally
from eplb.worker.native._routing import LANE_PERIOD, LANE_STEP

_NUMPY = {torch.int32: np.int32, torch.int64: np.int64}


@kernel
def _count(ids: np.ndarray, counts: np.ndarray, valid: np.ndarray | None) -> bool:
    if valid is not None and len(valid) != len(ids):
        return False
    flat, experts = ids.ravel(), len(counts) - 2
    top_k = len(flat) // max(len(ids), 1)
    for token in range(len(ids)):
        if valid is None or valid[token]:
            for row in range(token * top_k, (token + 1) * top_k):
                # Unsigned, so that one comparison checks the range and numba allows for no negative index.
                expert = np.uint64(flat[np.uint64(row)])
                if expert < np.uint64(experts):
                    counts[expert + np.uint64(1)] += 1
    return True


@kernel
def _route(
    ids: np.ndarray,
    table: np.ndarray,
    experts: int,
    counts: np.ndarray | None,
    valid: np.ndarray | None,
    keep_padding: bool,
    slots: np.ndarray,
) -> bool:
    if counts is not None and not (len(counts) == experts + 2 and _count(ids, counts, valid)):
        return False
    flat, out, lanes = ids.ravel(), slots.ravel(), len(table) // (experts + 2)
    for row in range(len(flat)):
        start = ((row * LANE_STEP & LANE_PERIOD - 1) * lanes >> 16) * (experts + 2)
        expert = flat[np.uint64(row)]
        known = np.uint64(expert) < np.uint64(experts)
        slot = table[np.uint64(start + (1 + expert if known else 0))]
        out[np.uint64(row)] = slot if known or not keep_padding else -1
    return True


class _KeptView:
    """`tensor.numpy()` costs a microsecond, so tables and counters keep theirs. A copy of the tensor gets none."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.address, self.array = tensor.data_ptr(), tensor.numpy()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()


def _array(tensor: torch.Tensor) -> np.ndarray:
    view = tensor.__dict__.get("eplb_view")
    if not view or view.address != tensor.data_ptr():
        view = tensor.__dict__["eplb_view"] = _KeptView(tensor)
    return view.array


def _serves(ids: torch.Tensor, tally: Tally | None) -> bool:
    if not (ids.is_cpu and ids.dtype in _NUMPY and ids.ndim):
        return False
    if tally is None:
        return True
    counts, by_slot, valid, enabled = tally
    plain_mask = valid is None or (valid.ndim == 1 and valid.is_cpu and not valid.dtype.is_floating_point)
    return plain_mask and not by_slot and enabled is None and counts.is_cpu


def count(ids: torch.Tensor, tally: Tally) -> bool:
    valid = tally.valid
    return _serves(ids, tally) and _count(ids.numpy(), _array(tally.counts), None if valid is None else valid.numpy())


def route(
    ids: torch.Tensor,
    table: torch.Tensor,
    shape: TableShape,
    tally: Tally | None,
    keep_padding: bool,
    dtype: torch.dtype,
) -> torch.Tensor | None:
    if shape.level or dtype not in _NUMPY or not _serves(ids, tally):
        return None
    array, counts, valid = ids.numpy(), None, None
    if tally is not None:
        counts, valid = _array(tally.counts), None if tally.valid is None else tally.valid.numpy()
    slots = np.empty(array.shape, _NUMPY[dtype])
    served = _route(array, _array(table), shape.experts, counts, valid, keep_padding, slots)
    return torch.from_numpy(slots) if served else None
