"""The two modules that MindIE-SD's MoE layers hold."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from eplb import worker
from eplb.core import InvalidArgumentError, contiguous_layout, slots_per_rank
from eplb.worker.native import LayerCounters, LayerSlots


class ExpertLoadCollector(worker.ExpertLoadCollector, nn.Module):
    def __init__(self, routed_expert_num: int, lb_interval: int = 1) -> None:
        nn.Module.__init__(self)
        super().__init__(routed_expert_num)
        self.routed_expert_num, self.lb_interval = routed_expert_num, lb_interval
        self.experts_of: Callable[[torch.Tensor], torch.Tensor] | None = None  # when the model collects slots
        self.task_transfer: Any = None  # set by a thread body that serves it without a pool

    def collect_expert_load(self, indices_expert: torch.Tensor) -> None:
        """Count routed rows by expert id. Ids out of range are padding."""
        if indices_expert.device != self.state.counts.device:
            self.state = LayerCounters(self.routed_expert_num, indices_expert.device)  # used without a pool
        ids = indices_expert.flatten()
        if self.experts_of:
            ids = self.experts_of(ids)
        self.collect(ids, (ids >= 0) & (ids < self.routed_expert_num))
        if self.task_transfer is not None:
            self.task_transfer.profile_emit_task()

    def get_expert_load(self) -> torch.Tensor:
        """Prefix sums of the counts that no step has taken up yet, which are then cleared. Syncs with the host."""
        load = self.state.counts.cumsum(0).cpu()
        self.reset()
        return load

    def reset(self) -> None:
        self.state.counts.zero_()


class DynamicDispatcher(worker.DynamicDispatcher, nn.Module):
    """`weight1` and `weight2` hold all experts on dimension 0. They are let go of when the pool is constructed."""

    device_indices_map: torch.Tensor
    local_expert_indices_map: torch.Tensor

    def __init__(
        self, routed_expert_num: int, weight1: torch.Tensor, weight2: torch.Tensor, ep_rank: int, ep_size: int
    ) -> None:
        nn.Module.__init__(self)
        if not len(weight1) == len(weight2) == routed_expert_num:
            raise InvalidArgumentError(
                f"weight1 and weight2 hold {len(weight1)} and {len(weight2)} experts; pass all {routed_expert_num}."
            )
        if not 0 <= ep_rank < ep_size <= routed_expert_num:
            raise InvalidArgumentError(f"rank {ep_rank} of {ep_size} is impossible with {routed_expert_num} experts.")
        self.routed_expert_num, self.ep_rank, self.ep_size = routed_expert_num, ep_rank, ep_size
        self._whole = {"weight1": weight1.detach(), "weight2": weight2.detach()}
        self._on_check: Callable[[DynamicDispatcher], None] | None = None  # set once it is in a pool
        self.update_flag = self._handed_over = False
        # Without a pool: the update that waits for the next check, and the weights of the last one that was taken.
        self._staged: dict[str, Any] | None = None
        self._taken: tuple[nn.ParameterList, nn.ParameterList] | None = None
        self.expert_trans_tensor: torch.Tensor | None = None
        # The slots come later: only the scheduler knows --redundant, and only the pool the device.
        blocks = np.arange(ep_size + 1) * routed_expert_num // ep_size
        self.local_expert_list = list(range(blocks[ep_rank], blocks[ep_rank + 1]))
        self.local_expert_num = len(self.local_expert_list)
        owners = torch.from_numpy(np.repeat(np.arange(ep_size), np.diff(blocks)))
        local = (torch.arange(routed_expert_num) - int(blocks[ep_rank])).where(owners == ep_rank, -1)
        self.register_buffer("device_indices_map", owners.int(), persistent=False)
        self.register_buffer("local_expert_indices_map", local.int(), persistent=False)

    def get_device_indices(self, indices_expert: torch.Tensor) -> torch.Tensor:
        """The rank that computes each row."""
        if self._on_check and self.mode == "ag" and self.state.layout.size > self.routed_expert_num:
            # One map for all ranks could name only one replica of an expert; rows can be shared out.
            return (self.route(indices_expert) // self.state.layout.shape[1]).int()
        return self.device_indices_map[indices_expert]

    def get_local_expert_indices(self, indices_expert: torch.Tensor) -> torch.Tensor:
        """The slot of each expert on this rank, or -1."""
        return self.local_expert_indices_map[indices_expert]

    def get_expert_trans_tensor(self) -> torch.Tensor | None:
        """`[experts, ranks x slots]`: `scores @ it` puts scores from expert order in slot order. None at first."""
        return self.expert_trans_tensor

    def check_consistency(self) -> bool:
        """Whether this pass must call `update_module_weight_and_map`. Call it once in each pass of the layer."""
        if self._on_check:
            self._on_check(self)
            # The first pass hands over the slots, so that the model lets go of its own copy.
            self.update_flag |= not self._handed_over
        elif (update := self._staged) is not None:
            with torch.inference_mode():
                self.device_indices_map.copy_(update["device_indices_map"])
                self.local_expert_indices_map.copy_(update["local_expert_indices_map"])
            self._taken, self.expert_trans_tensor = (
                (update["weight1"], update["weight2"]),
                update["expert_trans_tensor"],
            )
            self.local_expert_list = list(update["local_expert_list"])
            self.local_expert_num, self.update_flag, self._staged = len(self.local_expert_list), True, None
        return self.update_flag

    def update_module_weight_and_map(
        self,
    ) -> tuple[nn.ParameterList, nn.ParameterList, int, torch.Tensor, torch.Tensor, list[int]]:
        if not (self._on_check or self._taken):
            raise InvalidArgumentError(
                "there is no update before construct_expert_info_transfer_pool is called, or check_consistency() "
                "has found one."
            )
        self.update_flag, self._handed_over = False, True
        weight1, weight2 = self._taken or (
            nn.ParameterList(nn.Parameter(e, False) for e in slots) for slots in self.weights.values()
        )
        maps = self.device_indices_map, self.local_expert_indices_map
        return weight1, weight2, self.local_expert_num, *maps, self.local_expert_list

    @property
    def weight1_list_cpu(self) -> list[torch.Tensor]:
        """All experts, until the pool is constructed."""
        return list(self._whole.get("weight1", ()))

    @property
    def weight2_list_cpu(self) -> list[torch.Tensor]:
        return list(self._whole.get("weight2", ()))

    @property
    def update_valid_tensor(self) -> torch.Tensor:
        return torch.tensor([int(self._staged is not None)], device=self.device_indices_map.device)

    def copy_module_weight_and_map(self, **update: Any) -> None:
        """Stage an update for the next `check_consistency`. Only for one process without a pool."""
        if self._on_check or (dist.is_initialized() and dist.get_world_size() > 1):
            raise InvalidArgumentError(
                "one rank cannot take an update by itself, since the others would not switch in the same pass. "
                "Call construct_expert_info_transfer_pool on every rank, and leave the updates to the scheduler."
            )
        experts, held = self.routed_expert_num, list(update["local_expert_list"])
        ranks, slots = update["device_indices_map"].tolist(), update["local_expert_indices_map"].tolist()
        if not (
            np.shape(ranks) == np.shape(slots) == (experts,)
            and all(0 <= expert < experts and slots[expert] == slot for slot, expert in enumerate(held))
            and all(0 <= rank < self.ep_size and (rank != self.ep_rank or e in held) for e, rank in enumerate(ranks))
        ):
            raise InvalidArgumentError(
                f"the update's maps do not fit its local_expert_list {held}. For each of the {experts} experts, "
                "device_indices names a rank that holds it, and local_expert_indices its place in the list or -1."
            )
        self._staged = update

    def join_pool(self, on_check: Callable[["DynamicDispatcher"], None]) -> None:
        self._on_check, self._whole = on_check, {}
        if self.state.layout.size > self.routed_expert_num:
            self.publish()  # the model's own block of weights lacks the spare slots

    def experts_of(self, columns: torch.Tensor) -> torch.Tensor:
        """The experts behind columns of `scores @ get_expert_trans_tensor()`; -1 for a column out of range."""
        if self.expert_trans_tensor is None:
            return columns
        inside = columns.clamp(0, len(self._held) - 1)
        return self._held[inside].where(inside == columns, -1)

    def fill_slots(self, device: torch.device, spare_slots: int, mode: str) -> None:
        if self._on_check:
            raise InvalidArgumentError("this layer's DynamicDispatcher is already in a pool.")
        if self._staged or self._taken:
            raise InvalidArgumentError("this layer's DynamicDispatcher was updated outside a pool. Make a new one.")
        experts, ranks = self.routed_expert_num, self.ep_size
        layout = contiguous_layout(1, experts, ranks, slots_per_rank(experts, ranks, spare_slots))[0]
        own = layout[self.ep_rank].tolist()
        slots = {name: torch.stack([whole[e] for e in own]).to(device) for name, whole in self._whole.items()}
        self.state = LayerSlots(slots, layout, experts, self.ep_rank, mode)
        self.num_experts, self.rank, self.mode = experts, self.ep_rank, mode
        self.to(device)

    def publish(self) -> None:
        """Show the live layout in the maps, in place, and ask the model to take the weights."""
        layout, experts = self.state.layout, self.routed_expert_num
        slots = np.array([self._replica_to_use(np.flatnonzero(layout.ravel() == e), e) for e in range(experts)])
        local = np.full(experts, -1)
        local[layout[self.ep_rank]] = np.arange(layout.shape[1])
        with torch.inference_mode():
            self.device_indices_map.copy_(torch.from_numpy(slots // layout.shape[1]))
            self.local_expert_indices_map.copy_(torch.from_numpy(local))
        self.expert_trans_tensor = nn.functional.one_hot(torch.from_numpy(slots), layout.size).float()
        self._held = torch.tensor(layout.ravel(), device=self.state.table.device)
        self.local_expert_list = layout[self.ep_rank].tolist()
        self.local_expert_num, self.update_flag = len(self.local_expert_list), True

    def _replica_to_use(self, slots: np.ndarray, expert: int) -> int:
        if self.mode == "ag":
            return slots[expert % len(slots)]
        # A holder keeps its own tokens, and the other ranks are dealt out to the holders.
        holders = (slots // self.state.layout.shape[1]).tolist()
        if self.ep_rank in holders:
            return slots[holders.index(self.ep_rank)]
        return slots[(self.ep_rank - sum(holder < self.ep_rank for holder in holders) + expert) % len(slots)]
