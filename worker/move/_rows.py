"""An expert as one row of bytes: its tensors one after another, then a checksum."""

import zlib

import numpy as np
import torch

from eplb.core import TransferError
from eplb.worker._engine import Weights
from eplb.worker.move._formats import as_bits, check_movable, fill_slot, private_format

_ALIGN = 64


def _describe(weights: Weights) -> list[str]:
    return [
        f"{name} {part[0].dtype} {(len(part), *part[0].shape)}"
        + ("" if (form := private_format(part[0])) is None else f" in format {form}")
        for name, part in sorted(weights.items())
    ]


def copy_bytes(target: torch.Tensor, source: torch.Tensor) -> None:
    """Within the host or onto a device."""
    if target.is_cpu:
        np.copyto(target.numpy(), source.numpy())  # memcpy, which is faster than torch's copy on one thread
    else:
        target.copy_(source, non_blocking=True)


class RowFormat:
    """Where each of a layer's tensors lies in a row."""

    def __init__(self, weights: Weights) -> None:
        for name, part in weights.items():
            check_movable(name, part)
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

    def parts(self, weights: Weights, slot: int, row: torch.Tensor) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
        """For each of the expert's tensors: its name, the tensor in `slot`, and the matching view of `row`."""
        parts = []
        for name, start in self._starts.items():
            live = weights[name][slot].detach()
            parts.append((name, live, row[start : start + live.nbytes].view(live.dtype).view(live.shape)))
        return parts

    def pack(self, weights: Weights, slot: int, row: torch.Tensor) -> None:
        for _, live, packed in self.parts(weights, slot, row):
            as_bits(packed).copy_(as_bits(live), non_blocking=True)

    def unpack(self, weights: Weights, slot: int, row: torch.Tensor) -> None:
        for _, live, packed in self.parts(weights, slot, row):
            fill_slot(live, packed)

    def checksum(self, host_row: torch.Tensor, expert: int) -> torch.Tensor:
        # Seeded with the expert, so that the wrong expert's intact bytes fail too.
        return torch.tensor([zlib.crc32(host_row[: self._end].numpy().data, expert)], device="cpu")

    def seal(self, row: torch.Tensor) -> torch.Tensor:
        """The part of `row` that holds its checksum."""
        return row[self._end : self._end + 8].view(torch.int64)
