"""Routing one layer's tokens to slots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn
from torch.compiler import is_compiling

from eplb.core import InvalidArgumentError, interleaved_layout, slots_per_rank
from eplb.worker._device import resolve_device
from eplb.worker.native._layer_slots import LayerSlots
from eplb.worker.native._routing import ROWS_PREPARED


def start_layout(num_experts: int, ranks: int, spare_slots: int = 1) -> np.ndarray:
    """`[ranks, slots]`: the experts that each rank loads at the start."""
    # A lone rank holds every expert, so it has no use for spare slots.
    slots = slots_per_rank(num_experts, ranks, min(spare_slots, 0) if ranks == 1 else spare_slots)
    return interleaved_layout(1, num_experts, ranks, slots)[0]


class DynamicDispatcher:
    """One layer's slots and routing. Keep it on the MoE module as `dispatcher`.

    `weights` holds this rank's experts in the order of `layout[rank]`: named tensors `[slots, ...]`, or a module,
    of which every parameter and buffer with one row per slot counts. They are changed in place when experts move.
    `layout` is `[ranks, slots]`. In mode "a2a" a rank routes its own tokens; in "ag" each routes all of them.
    """

    _last_views: tuple[Any, ...] = (None, None, None)

    def __init__(
        self,
        weights: Mapping[str, torch.Tensor] | nn.Module,
        layout: ArrayLike,
        *,
        num_experts: int,
        rank: int,
        mode: str = "a2a",
    ) -> None:
        self.state = LayerSlots(weights, layout, num_experts, rank, mode)
        self.num_experts, self.rank, self.mode = num_experts, rank, mode

    @classmethod
    def shard(
        cls,
        experts: Mapping[str, torch.Tensor],
        *,
        rank: int,
        ranks: int,
        spare_slots: int = 1,
        mode: str = "a2a",
        device: str | torch.device | None = None,
    ) -> "DynamicDispatcher":
        """Copy this rank's share out of named tensors `[experts, ...]`, which are not kept."""
        sizes = {name: len(tensor) if tensor.dim() else 0 for name, tensor in experts.items()}
        if len(set(sizes.values())) != 1:
            raise InvalidArgumentError(f"experts' tensors must all have one row per expert, but have {sizes}.")
        count = next(iter(sizes.values()))
        layout = start_layout(count, ranks, spare_slots)
        own = layout[rank % ranks].tolist()
        target = None if device is None else resolve_device(device)
        slots = {name: torch.stack([tensor.detach()[e] for e in own]).to(target) for name, tensor in experts.items()}
        return cls(slots, layout, num_experts=count, rank=rank, mode=mode)

    @property
    def layout(self) -> np.ndarray:
        """A copy of the live layout, `[ranks, slots]`."""
        return self.state.layout.copy()

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """The tensors `[slots, ...]` that move with an expert."""
        return self.state.weights

    def route(self, expert_ids: torch.Tensor) -> torch.Tensor:
        """Global slots, `rank * slots + slot`, for `expert_ids` `[tokens, top_k]`; no host sync.

        Replicas get even shares. Padding must have an id from -1 to `num_experts - 1`, and gets some valid slot.
        """
        if not is_compiling():
            shape, lanes, table = self._last_views
            if shape == expert_ids.shape:
                return table.gather(-1, lanes.add(expert_ids))
            if expert_ids.dim() and expert_ids.numel() <= ROWS_PREPARED:
                # Making these views costs half as much as the lookup, and batch sizes repeat.
                table = self.state.table.view(-1).expand(*expert_ids.shape[:-1], -1)
                self._last_views = expert_ids.shape, self._lanes_like(expert_ids), table
        return self.state.table.take(self._lanes_like(expert_ids) + expert_ids)

    def _lanes_like(self, expert_ids: torch.Tensor) -> torch.Tensor:
        rows = expert_ids.numel()
        return (self.state.lanes[:rows] if rows <= ROWS_PREPARED else self.state.lane_starts(rows)).view(
            expert_ids.shape
        )

    def load(self, name: str, experts: torch.Tensor) -> None:
        """Fill the slots of tensor `name` from `experts` `[experts, ...]`, following the live layout.

        Once attached, call it inside `Balancer.paused()`.
        """
        if self.state.lifecycle is not None:
            self.state.lifecycle.allow_reload()
        slots = self.weights.get(name)
        if slots is None:
            raise InvalidArgumentError(f"there is no tensor {name!r}. Choose from {', '.join(self.weights)}.")
        if experts.shape != (self.num_experts, *slots.shape[1:]):
            raise InvalidArgumentError(
                f"{name} has shape {tuple(experts.shape)}; expected {(self.num_experts, *slots.shape[1:])}."
            )
        with torch.inference_mode():
            for slot, expert in enumerate(self.state.layout[self.rank].tolist()):
                slots[slot].copy_(experts[expert])
