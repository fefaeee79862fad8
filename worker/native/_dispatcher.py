"""One layer's slots on this rank, and routing its tokens to them."""

from collections.abc import Callable, Mapping
from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from eplb.core import InvalidArgumentError, check_layout, interleaved_layout, slots_per_rank

from .._balancer import Balancer
from .._device import resolve_device
from .._engine import Weights
from .._rows import check_movable, fill_slot
from ._collector import ExpertLoadCollector
from ._router import Router


def _nobody() -> None:
    """A lambda would keep a dispatcher from being pickled."""


class LayerSlots:
    """The state behind a dispatcher. `layout` is the one that `table` was made for."""

    def __init__(
        self,
        weights: Weights | nn.Module,
        layout: ArrayLike,
        num_experts: int,
        rank: int,
        mode: str,
        dispatch: str = "static",
        wake_cost: float | str = 0,
    ) -> None:
        if np.ndim(layout) != 2:
            raise InvalidArgumentError(f"layout has shape {np.shape(layout)}; one layer's is [ranks, slots].")
        self.layout = check_layout(np.array(layout)[None], num_experts, allow_empty=True)[0]
        if not 0 <= rank < len(self.layout):
            raise InvalidArgumentError(
                f"rank is {rank}, but the layout has ranks 0 to {len(self.layout) - 1}. "
                "Give the rank within the expert-parallel group, not the global one."
            )
        self.num_experts, self.rank, self.mode = num_experts, rank, mode
        self.owner, self.dispatch, self.wake_cost = weights, dispatch, wake_cost  # as they were asked for
        self.rule = "split" if dispatch == "level" else "even"  # what the planner should assume
        self.balancer: Callable[[], Balancer | None] = _nobody  # the one that last took these slots, if it lives
        self.router = Router(self.layout, num_experts, rank, mode, self.check_weights(), dispatch, wake_cost)
        self._note(self.layout)

    def _note(self, layout: np.ndarray) -> None:
        self.layout = layout
        # The wake cost too, since ranks that split differently would disagree on who computes a token.
        digest = blake2b(np.append(layout, self.router.wake_cost).astype(np.int64).tobytes(), digest_size=8).digest()
        self.digest: list[int] = np.frombuffer(digest, np.int32).tolist()

    def regroup(self, layout: np.ndarray, rank: int) -> None:
        """Serve as `rank` of another group. The table is a new one, so graphs must be captured again."""
        old = self.router
        self.router = Router(layout, self.num_experts, rank, self.mode, old.table.device, self.dispatch, self.wake_cost)
        self.rank = rank
        self._note(layout)

    @property
    def table(self) -> torch.Tensor:
        return self.router.table

    @property
    def lanes(self) -> torch.Tensor:
        return self.router.lanes

    @property
    def weights(self) -> dict[str, Any]:
        # Looked up each time, since a reload or a wake may have put new tensors in the owner.
        if not isinstance(self.owner, nn.Module):
            return dict(self.owner)
        named = chain(self.owner.named_parameters(), self.owner.named_buffers())
        return {name: tensor for name, tensor in named if tensor.shape[:1] == self.layout.shape[1:]}

    def show(self, layout: np.ndarray, table: torch.Tensor) -> None:
        self.table.copy_(table, non_blocking=True)
        self._note(layout)

    def check_weights(self) -> torch.device:
        weights, slots = self.weights, self.layout.shape[1]
        if not weights:
            raise InvalidArgumentError(f"weights has no tensor with one row for each of the {slots} slots.")
        devices = set()
        for name, part in weights.items():
            stacked = isinstance(part, torch.Tensor)
            if (part.shape[:1] if stacked else (len(part),)) != (slots,):
                found = f"shape {tuple(part.shape)}" if stacked else f"{len(part)} tensors"
                raise InvalidArgumentError(
                    f"{name} has {found}, but a rank has {slots} slots. Pass only this rank's experts, or use "
                    "DynamicDispatcher.shard."
                )
            check_movable(name, part)
            devices |= {str(tensor.device) for tensor in ([part] if stacked else part)}
        if len(devices) > 1:
            raise InvalidArgumentError(f"an expert's tensors are on {' and '.join(sorted(devices))}. Use one device.")
        return resolve_device(devices.pop())


def start_layout(num_experts: int, ranks: int, spare_slots: int = 1) -> np.ndarray:
    """`[ranks, slots]`: the experts that each rank loads at the start."""
    # A lone rank holds every expert, so it has no use for spare slots.
    slots = slots_per_rank(num_experts, ranks, min(spare_slots, 0) if ranks == 1 else spare_slots)
    return interleaved_layout(1, num_experts, ranks, slots)[0]


class DynamicDispatcher:
    """One layer's slots and routing. Keep it on the MoE module as `dispatcher`.

    `weights` holds this rank's experts in the order of `layout[rank]`: named tensors `[slots, ...]` or lists with a
    tensor for each slot, or a module, of which every parameter and buffer with one row per slot counts. They are
    changed in place when experts move. `layout` is `[ranks, slots]`, with -1 for an empty slot. In mode "a2a" a rank
    routes its own tokens; in "ag" each routes all of them.

    With `dispatch="static"` replicas get even shares, and with "level" shares that level each step's load.
    `wake_cost` is the time, in tokens, that a slot with any tokens takes to read its weights; with "auto", `attach`
    measures it. Levelling and the split of `ExpertParallelLayer` wake a replica only where that pays.
    """

    def __init__(
        self,
        weights: Weights | nn.Module,
        layout: ArrayLike,
        *,
        num_experts: int,
        rank: int,
        mode: str = "a2a",
        dispatch: str = "static",
        wake_cost: float | str = 0,
    ) -> None:
        self.state = LayerSlots(weights, layout, num_experts, rank, mode, dispatch, wake_cost)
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
        dispatch: str = "static",
        wake_cost: float | str = 0,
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
        return cls(slots, layout, num_experts=count, rank=rank, mode=mode, dispatch=dispatch, wake_cost=wake_cost)

    @property
    def layout(self) -> np.ndarray:
        """A copy of the live layout, `[ranks, slots]`."""
        return self.state.layout.copy()

    @property
    def weights(self) -> dict[str, Any]:
        """What moves with an expert: tensors `[slots, ...]`, or lists with one for each slot."""
        return self.state.weights

    def route(
        self,
        expert_ids: torch.Tensor,
        valid: torch.Tensor | None = None,
        *,
        collector: ExpertLoadCollector | None = None,
        load: torch.Tensor | None = None,
        keep_padding: bool = False,
        dtype: torch.dtype = torch.int64,
    ) -> torch.Tensor:
        """Global slots, `rank * slots + slot`, for `expert_ids` `[tokens, top_k]`; no host sync.

        Ids out of range are padding, and are spread over the filled slots, or become -1 with `keep_padding`. With a
        `collector`, the same launch does its `collect(expert_ids, valid)`. For "level" in mode "a2a", `load`
        `[experts]` is this step's rows on all ranks together; without it a rank levels its own.
        """
        if collector is None and valid is not None:
            raise InvalidArgumentError("valid says which tokens are counted, so it needs a collector. Pass one.")
        tally = None if collector is None else collector.state.tally(valid)
        return self.state.router.route(expert_ids, tally, load, keep_padding, dtype)

    def load(self, name: str, experts: torch.Tensor) -> None:
        """Fill the slots of tensor `name` from `experts` `[experts, ...]`, following the live layout.

        Once attached, call it inside `Balancer.paused()`.
        """
        if balancer := self.state.balancer():
            balancer.health.begin_reload()
        slots = self.weights.get(name)
        if slots is None:
            raise InvalidArgumentError(f"there is no tensor {name!r}. Choose from {', '.join(self.weights)}.")
        if experts.shape != (wanted := (self.num_experts, *slots[0].shape)):
            raise InvalidArgumentError(f"{name} has shape {tuple(experts.shape)}; expected {wanted}.")
        with torch.inference_mode():
            for slot, expert in enumerate(self.state.layout[self.rank].tolist()):
                if expert >= 0:
                    fill_slot(slots[slot], experts[expert])
