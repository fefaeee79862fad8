"""One layer's slots on this rank, and the table that sends tokens to them."""

from collections.abc import Mapping
from itertools import chain

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from eplb.core import InvalidArgumentError, check_choice, check_layout
from eplb.wire import MODES
from eplb.worker._device import resolve_device
from eplb.worker._lifecycle import Lifecycle
from eplb.worker.native._routing import ROWS_PREPARED, lane_starts, prepared_lane_starts, routing_table


class LayerSlots:
    """The state behind a dispatcher. `layout` is the one that `table` was made for."""

    def __init__(
        self, weights: Mapping[str, torch.Tensor] | nn.Module, layout: ArrayLike, num_experts: int, rank: int, mode: str
    ) -> None:
        check_choice("mode", mode, MODES)
        if np.ndim(layout) != 2:
            raise InvalidArgumentError(f"layout has shape {np.shape(layout)}; one layer's is [ranks, slots].")
        self.layout = check_layout(np.array(layout)[None], num_experts)[0]
        if not 0 <= rank < len(self.layout):
            raise InvalidArgumentError(
                f"rank is {rank}, but the layout has ranks 0 to {len(self.layout) - 1}. "
                "Give the rank within the expert-parallel group, not the global one."
            )
        self.num_experts, self.rank, self.mode = num_experts, rank, mode
        self.owner = weights
        self.lifecycle: Lifecycle | None = None  # of the balancer that last took these slots
        device = self.check_weights()
        with torch.inference_mode(False):
            self.table = self.table_for(self.layout).to(device)
        self.lanes = prepared_lane_starts(len(self.table) - 1, num_experts, device)

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        # Looked up each time, since a reload or a wake may have put new tensors in the owner.
        if not isinstance(self.owner, nn.Module):
            return dict(self.owner)
        named = chain(self.owner.named_parameters(), self.owner.named_buffers())
        return {name: tensor for name, tensor in named if tensor.shape[:1] == self.layout.shape[1:]}

    def table_for(self, layout: np.ndarray) -> torch.Tensor:
        return routing_table(layout, self.num_experts, self.rank, self.mode)

    def show(self, layout: np.ndarray, table: torch.Tensor) -> None:
        self.table.copy_(table, non_blocking=True)
        self.layout = layout

    def lane_starts(self, rows: int) -> torch.Tensor:
        return lane_starts(rows, len(self.table) - 1, self.num_experts, self.table.device)

    def restore_lanes(self) -> None:
        self.lanes.copy_(self.lane_starts(ROWS_PREPARED))

    def check_weights(self) -> torch.device:
        weights, slots = self.weights, self.layout.shape[1]
        if not weights:
            raise InvalidArgumentError(f"weights has no tensor with one row for each of the {slots} slots.")
        for name, tensor in weights.items():
            if tensor.shape[:1] != (slots,):
                raise InvalidArgumentError(
                    f"{name} has shape {tuple(tensor.shape)}, but a rank has {slots} slots. Pass only this rank's "
                    "experts, or use DynamicDispatcher.shard."
                )
            if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
                raise InvalidArgumentError(f"{name} is expanded, so it cannot be written in place. Clone it first.")
        devices = {str(tensor.device) for tensor in weights.values()}
        if len(devices) > 1:
            raise InvalidArgumentError(f"an expert's tensors are on {' and '.join(sorted(devices))}. Use one device.")
        return resolve_device(devices.pop())
