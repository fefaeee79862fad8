"""Static counting and routing on the CPU in compiled loops. One torch call would cost as much as all of it."""

import numpy as np
import torch

from eplb.planner import kernel
from eplb.worker.native._call import Tally
from eplb.worker.native._routing import LANE_PERIOD, LANE_STEP

_NUMPY = {torch.int32: np.int32, torch.int64: np.int64}


@kernel
def _count(ids: np.ndarray, counts: np.ndarray, valid: np.ndarray | None) -> None:
    flat, experts = ids.ravel(), len(counts) - 2
    top_k = len(flat) // len(ids)
    for token in range(len(ids)):
        if valid is None or valid[token]:
            for row in range(token * top_k, (token + 1) * top_k):
                # Unsigned, so that one comparison checks the range and numba allows for no negative index.
                expert = np.uint64(flat[np.uint64(row)])
                if expert < np.uint64(experts):
                    counts[expert + np.uint64(1)] += 1


@kernel
def _route(ids: np.ndarray, table: np.ndarray, lanes: int, experts: int, keep_padding: bool, slots: np.ndarray) -> None:
    flat, out = ids.ravel(), slots.ravel()
    for row in range(len(flat)):
        lane = (row * LANE_STEP & LANE_PERIOD - 1) * lanes >> 16
        if np.uint64(flat[row]) < np.uint64(experts):
            out[row] = table[np.uint64(lane * (experts + 2) + 1 + flat[row])]
        else:
            out[row] = -1 if keep_padding else table[lane * (experts + 2)]


def count(ids: torch.Tensor, tally: Tally) -> None:
    _count(ids.numpy(), tally.counts.numpy(), None if tally.valid is None else tally.valid.numpy())


def route(
    ids: torch.Tensor,
    table: torch.Tensor,
    lanes: int,
    experts: int,
    tally: Tally | None,
    keep_padding: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    array = ids.numpy()
    if tally is not None:
        _count(array, tally.counts.numpy(), None if tally.valid is None else tally.valid.numpy())
    slots = np.empty(array.shape, _NUMPY[dtype])
    _route(array, table.numpy(), lanes, experts, keep_padding, slots)
    return torch.from_numpy(slots)
