"""One layer's routing, without its weights."""

import numpy as np
import torch

from eplb.core import InvalidArgumentError, check_choice
from eplb.wire import MODES
from eplb.worker.native import _kernels, _torch_kernels
from eplb.worker.native._call import TableShape, Tally
from eplb.worker.native._pairing import MAX_WAKE_COST, level_table
from eplb.worker.native._routing import lane_count, lane_starts, lane_table, prepared_lane_starts, prepared_ones

ROUTES = ("static", "level")


def check_wake_cost(wake_cost: object) -> None:
    is_number = isinstance(wake_cost, int | float | np.integer | np.floating)
    if wake_cost != "auto" and not (is_number and 0 <= wake_cost <= MAX_WAKE_COST):  # type: ignore[operator]
        raise InvalidArgumentError(f'wake_cost is {wake_cost!r}; expected "auto", or tokens from 0 to {MAX_WAKE_COST}.')


class Router:
    """`layout` is `[ranks, slots]` and holds every expert. It may have empty slots, and an expert twice on a rank.

    `table` is all that depends on the layout, and keeps its address: `table.copy_(table_for(layout))` switches, also
    for a captured graph. With `wake_cost="auto"` the cost is 0 until the attribute is set and a table is made.
    """

    def __init__(
        self,
        layout: np.ndarray,
        num_experts: int,
        rank: int,
        mode: str,
        device: torch.device,
        dispatch: str = "static",
        wake_cost: float | str = 0,
    ) -> None:
        check_choice("mode", mode, MODES)
        check_choice("dispatch", dispatch, ROUTES)
        check_wake_cost(wake_cost)
        ranks, slots = layout.shape
        turn, sources = (rank, ranks) if mode == "a2a" else (0, 1)
        lanes, level = lane_count(ranks, mode), dispatch == "level"
        self.shape = TableShape(num_experts, ranks, slots, lanes, int(turn), sources, level, level and wake_cost != 0)
        self._mode = mode
        self.wake_cost = 0 if isinstance(wake_cost, str) else round(wake_cost)
        with torch.inference_mode(False):
            self.table = self.table_for(layout).to(device)
        self.lanes, self._ones = prepared_lane_starts(lanes, num_experts, device), prepared_ones(device)
        self.kernels = _kernels.choose_kernels(device, self.shape)

    def table_for(self, layout: np.ndarray) -> torch.Tensor:
        """On the host. Safe on any thread."""
        shape, layout = self.shape, np.asarray(layout, np.int64)
        # A compiled kernel would follow a wrong table to any address.
        held = np.unique(layout[layout != -1])
        if layout.shape != (shape.ranks, shape.slots) or not np.array_equal(held, np.arange(shape.experts)):
            raise InvalidArgumentError(
                f"a layout of shape {layout.shape} with {len(held)} different ids does not put the experts 0 to "
                f"{shape.experts - 1} on {shape.ranks} ranks of {shape.slots} slots."
            )
        table = lane_table(layout, shape.experts, shape.turn, self._mode).ravel()
        if shape.level:
            table = np.concatenate([table, level_table(layout, shape.experts, self.wake_cost)])
        return torch.from_numpy(table)

    def restore(self) -> None:
        """Write the buffers that all layers share again, after a sleep."""
        self.lanes.copy_(lane_starts(self.shape.lanes, self.shape.experts))
        self._ones.fill_(1)

    def route(
        self,
        ids: torch.Tensor,
        tally: Tally | None = None,
        load: torch.Tensor | None = None,
        keep_padding: bool = False,
        dtype: torch.dtype = torch.int64,
    ) -> torch.Tensor:
        """Global slots for `ids` `[tokens, top_k]`, counted into `tally`. No host sync.

        An id out of range is never counted, and gets a filled slot, or -1 with `keep_padding`. The tally's mask and
        flag change what is counted, never where a row goes. `load` `[experts]` is all ranks' rows, for levelling.
        """
        shape, table = self.shape, self.table
        if self.kernels == "cpu" and load is None and _kernels.is_eager(ids):
            slots = _kernels.compiled("cpu_kernel").route(ids, table, shape, tally, keep_padding, dtype)
            if slots is not None:
                return slots
        if ids.device != table.device:
            raise InvalidArgumentError(f"the ids are on {ids.device}, but the table on {table.device}. Use one device.")
        if dtype not in _kernels.ID_TYPES:
            raise InvalidArgumentError(f"dtype is {dtype}; slots are torch.int32 or torch.int64.")
        if tally is not None:
            tally.check(ids)
            if tally.counts.shape != ((shape.ranks * shape.slots if tally.by_slot else shape.experts + 2),):
                raise InvalidArgumentError(f"the counters are not those of a layer with {shape.experts} experts.")
        if load is not None:
            self._check_load(load)
        if self.kernels == "triton" and _kernels.suits_triton(ids):
            return _kernels.in_triton("route", ids, table, shape, tally, load, keep_padding, dtype)
        return _torch_kernels.route(ids, table, shape, tally, load, keep_padding, dtype, self.lanes, self._ones)

    def _check_load(self, load: torch.Tensor) -> None:
        if not self.shape.level:
            raise InvalidArgumentError('load was given, but only dispatch="level" follows it.')
        if (
            load.shape != (self.shape.experts,)
            or load.dtype not in _kernels.ID_TYPES
            or load.device != self.table.device
        ):
            raise InvalidArgumentError(
                f"load is {load.dtype} {tuple(load.shape)} on {load.device}; expected int32 or int64 "
                f"({self.shape.experts},) on {self.table.device}."
            )
