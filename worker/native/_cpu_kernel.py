"""Static counting and routing on the CPU in compiled loops. One torch call would cost as much as all of it.

Tensors are passed by address, since `tensor.numpy()` and unpacking the array take longer than the loops. So all checks
are made here. A call that is not served is declined, which leaves it to plain torch and its error messages.
"""

from typing import Any

import numpy as np
import torch
from numba import carray
from numba.core import types
from numba.extending import intrinsic

from eplb.planner import kernel
from eplb.worker.native._call import TableShape, Tally
from eplb.worker.native._routing import LANE_PERIOD, LANE_STEP

# Empty arrays, which tell a kernel the type behind an address.
_KINDS: dict[torch.dtype, np.ndarray] = {torch.int32: np.empty(0, np.int32), torch.int64: np.empty(0, np.int64)}
_ABSENT = 0  # an address


def _to_pointer(typing_context: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), build


_pointer: Any = intrinsic(_to_pointer)


@kernel
def _count(kind: np.ndarray, ids_at: int, tokens: int, rows: int, experts: int, counts_at: int, valid_at: int) -> None:
    ids = carray(_pointer(ids_at), rows, kind.dtype)
    counts, valid = carray(_pointer(counts_at), experts + 2, np.int32), carray(_pointer(valid_at), tokens, np.uint8)
    top_k = rows // max(tokens, 1)
    for token in range(tokens):
        if valid_at == _ABSENT or valid[token]:
            for row in range(token * top_k, (token + 1) * top_k):
                # Unsigned, so that one comparison checks the range and numba allows for no negative index.
                expert = np.uint64(ids[np.uint64(row)])
                if expert < np.uint64(experts):
                    counts[expert + np.uint64(1)] += 1


@kernel
def _route(
    kind: np.ndarray,
    ids_at: int,
    table_at: int,
    lanes: int,
    experts: int,
    counts_at: int,
    valid_at: int,
    keep_padding: bool,
    slots: np.ndarray,
) -> None:
    if counts_at != _ABSENT:
        _count(kind, ids_at, len(slots), slots.size, experts, counts_at, valid_at)
    out, width = slots.reshape(-1), np.uint64(experts + 2)
    ids = carray(_pointer(ids_at), len(out), kind.dtype)
    table = carray(_pointer(table_at), lanes * (experts + 2), np.int64)
    opposite = np.uint64(lanes // 2) * width
    for row in range(len(out)):
        expert = np.uint64(ids[row])
        known = expert < np.uint64(experts)
        column = expert + np.uint64(1) if known else np.uint64(0)
        slot = table[column]
        # No replica has more than half of the lanes. So an expert with one slot is known from two lanes, and the
        # other lanes, which are most of the table, need not come into the cache for it.
        if slot != table[opposite + column] or not known:
            slot = table[np.uint64((row * LANE_STEP & LANE_PERIOD - 1) * lanes >> 16) * width + column]
        out[row] = slot if known or not keep_padding else -1


def _addresses(tally: Tally, tokens: int, experts: int) -> tuple[int, int] | None:
    """Of the counters and the mask, if the loops can use them."""
    counts, by_slot, valid, enabled = tally
    if by_slot or enabled is not None or not counts.is_cpu or counts.nbytes != 4 * (experts + 2):
        return None
    if valid is None:
        return counts.data_ptr(), _ABSENT
    if valid.dtype is torch.bool and valid.shape == (tokens,) and valid.is_cpu and valid.is_contiguous():
        return counts.data_ptr(), valid.data_ptr()
    return None


def count(ids: torch.Tensor, tally: Tally) -> bool:
    kind, size, experts = _KINDS.get(ids.dtype), ids.shape, tally.counts.numel() - 2
    if kind is None or not (size and ids.is_cpu and (addresses := _addresses(tally, size[0], experts))):
        return False
    ids = ids.contiguous()
    _count(kind, ids.data_ptr(), size[0], size.numel(), experts, *addresses)
    return True


def route(
    ids: torch.Tensor,
    table: torch.Tensor,
    shape: TableShape,
    tally: Tally | None,
    keep_padding: bool,
    dtype: torch.dtype,
) -> torch.Tensor | None:
    kind, wanted, size = _KINDS.get(ids.dtype), _KINDS.get(dtype), ids.shape
    if kind is None or wanted is None or shape.level or not (size and ids.is_cpu):
        return None
    addresses = (_ABSENT, _ABSENT) if tally is None else _addresses(tally, size[0], shape.experts)
    if addresses is None:
        return None
    ids, slots = ids.contiguous(), np.empty(size, wanted.dtype)
    _route(kind, ids.data_ptr(), table.data_ptr(), shape.lanes, shape.experts, *addresses, keep_padding, slots)
    return torch.from_numpy(slots)
