"""What the three sets of kernels have in common: their arguments."""

from typing import NamedTuple

import torch

from eplb.core import InvalidArgumentError


class TableShape(NamedTuple):
    """What a router's table was made for. It stays the same from one layout to the next."""

    experts: int
    ranks: int
    slots: int
    lanes: int
    turn: int  # this rank in all-to-all mode, where ranks round differently on purpose; else 0
    sources: int  # how many ranks route rows of their own
    level: bool
    wakes: bool  # whether the wake cost is, or may become, other than 0

    @property
    def lane_entries(self) -> int:
        return self.lanes * (self.experts + 2)


class Tally(NamedTuple):
    """Where rows are counted, and which."""

    # By expert: int32 `[1 + experts + 1]`, whose ends may take the rows that are left out. Else `[global slots]`.
    counts: torch.Tensor
    by_slot: bool = False
    # A flag for each token, or one integer on the device (of shape `[]`): the number of leading tokens that are real.
    valid: torch.Tensor | None = None
    enabled: torch.Tensor | None = None  # one flag on the device; nothing is counted while it is false

    def check(self, ids: torch.Tensor) -> None:
        """Compiled kernels check nothing, and would read past a mask that is too short."""
        counts, _, valid, enabled = self
        if valid is not None and valid.dim() and valid.numel() != ids.shape[0]:
            raise InvalidArgumentError(f"valid has {valid.numel()} entries for {ids.shape[0]} tokens.")
        device = ids.device
        for tensor in (counts, valid, enabled):
            if tensor is not None and tensor.device != device:
                raise InvalidArgumentError(
                    f"the ids are on {device}, but the counters or the mask on {tensor.device}. Use one device."
                )
