"""An expert as one row of bytes: its tensors one after another, then a checksum.

A tensor in one of Ascend's private formats, such as FRACTAL_NZ, does not have its bytes in the order of its strides.
A copy into a part of it, or from a plain tensor, can corrupt it. So only a whole one is copied, from one of its format.
"""

import zlib
from collections.abc import Sequence
from importlib import import_module

import numpy as np
import torch

from eplb.core import InvalidArgumentError, TransferError

from ._engine import Weights

_ALIGN = 64
_ND = 2
_PLAIN_FORMATS = (-1, 0, 1, _ND, 30)  # undefined, NCHW, NHWC, ND, NCDHW
# Copies go through integers, which every device can copy bit for bit; float8 and int4 kernels are often missing.
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def private_format(tensor: torch.Tensor) -> int | None:
    if tensor.device.type != "npu":
        return None
    found = int(import_module("torch_npu").get_npu_format(tensor))
    return None if found in _PLAIN_FORMATS else found


def in_format(plain: torch.Tensor, form: int) -> torch.Tensor:
    return import_module("torch_npu").npu_format_cast(plain.clone(memory_format=torch.contiguous_format), form)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view as integers; of a tensor in a private format, a plain copy."""
    tensor = tensor.detach()
    if private_format(tensor) is not None:
        tensor = import_module("torch_npu").npu_format_cast(tensor, _ND)
    return tensor.view(_SAME_SIZE.get(tensor.element_size(), tensor.dtype))


def fill_slot(slot: torch.Tensor, plain: torch.Tensor) -> None:
    if (form := private_format(slot)) is not None:
        slot.copy_(in_format(plain.to(slot.device, slot.dtype), form))
    elif slot.dtype == plain.dtype:
        as_bits(slot).copy_(as_bits(plain))
    else:
        slot.copy_(plain)


def check_movable(name: str, part: torch.Tensor | Sequence[torch.Tensor]) -> None:
    """Refuse a tensor `[slots, ...]`, or a list with one for each slot, whose slots cannot be written one by one."""
    stacked = isinstance(part, torch.Tensor)
    tensors = [part] if isinstance(part, torch.Tensor) else list(part)
    for tensor in tensors:
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise InvalidArgumentError(f"{name} is expanded, so it cannot be written in place. Clone it first.")
        if (form := private_format(tensor)) is not None and (stacked or tensor.storage_offset()):
            raise InvalidArgumentError(
                f"{name} holds all slots in one tensor of Ascend's format {form} (FRACTAL_NZ is 29), which a move "
                "would corrupt. Keep it in the ND format, or give a list with a tensor of its own for each slot."
            )
    if len({(tensor.shape, tensor.dtype, private_format(tensor)) for tensor in tensors}) > 1:
        raise InvalidArgumentError(f"the slots of {name} differ in shape, dtype or format. Make them alike.")
    if len({id(tensor) for tensor in tensors}) < len(tensors):
        raise InvalidArgumentError(f"{name} names one tensor for two slots. Clone it for each.")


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
