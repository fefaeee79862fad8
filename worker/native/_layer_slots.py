"""One layer's slots on this rank, and the table that sends tokens to them."""

from hashlib import blake2b
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from eplb.core import InvalidArgumentError, check_layout
from eplb.worker._device import resolve_device
from eplb.worker._engine import Weights
from eplb.worker._lifecycle import Lifecycle
from eplb.worker.move import check_movable
from eplb.worker.native._router import Router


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
        self.lifecycle: Lifecycle | None = None  # of the balancer that last took these slots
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
