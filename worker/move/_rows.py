"""An expert as one row of bytes: its tensors one after another, then a checksum."""

import zlib

import numpy as np
import torch

from eplb.core import TransferError
from eplb.worker._engine import Weights

_ALIGN = 64
# Copies go through integers, which every device can copy bit for bit; float8 and float4 kernels are often missing.
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _describe(weights: Weights) -> list[str]:
    return [f"{name} {part[0].dtype} {(len(part), *part[0].shape)}" for name, part in sorted(weights.items())]


def copy_bytes(target: torch.Tensor, source: torch.Tensor) -> None:
    """Within the host or onto a device."""
    if target.is_cpu:
        np.copyto(target.numpy(), source.numpy())  # memcpy, which is faster than torch's copy on one thread
    else:
        target.copy_(source, non_blocking=True)


class RowFormat:
    """Where each of a layer's tensors lies in a row."""

    def __init__(self, weights: Weights) -> None:
        self.description = _describe(weights)
        self.expert_bytes = sum(tensor[0].nbytes for tensor in weights.values())
        self._starts = {}
        self._end = 0
        for name in sorted(weights):
            self._starts[name] = self._end
            self._end += -(-weights[name][0].nbytes // _ALIGN) * _ALIGN
        self.size = self._end + _ALIGN

    def check(self, weights: Weights) -> None:
        if (found := _describe(weights)) != self.description:
            raise TransferError(
                f"the experts' tensors were {self.description} at attach and are now {found}. "
                "Attach after the weights have their final form."
            )

    def pairs(self, weights: Weights, slot: int, row: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """For each tensor, its view in `slot` and the matching view in `row`."""
        pairs = []
        for name, start in self._starts.items():
            tensor = weights[name][slot].detach()
            part = tensor.view(_SAME_SIZE.get(tensor.element_size(), tensor.dtype))
            pairs.append((part, row[start : start + part.nbytes].view(part.dtype).view(part.shape)))
        return pairs

    def pack(self, weights: Weights, slot: int, row: torch.Tensor) -> None:
        for part, packed in self.pairs(weights, slot, row):
            packed.copy_(part, non_blocking=True)

    def checksum(self, host_row: torch.Tensor, expert: int) -> torch.Tensor:
        # Seeded with the expert, so that the wrong expert's intact bytes fail too.
        return torch.tensor([zlib.crc32(host_row[: self._end].numpy().data, expert)], device="cpu")

    def seal(self, row: torch.Tensor) -> torch.Tensor:
        """The part of `row` that holds its checksum."""
        return row[self._end : self._end + 8].view(torch.int64)
