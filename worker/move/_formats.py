"""Ascend's private weight formats, such as FRACTAL_NZ.

Such a tensor's bytes are not in the order of its strides, so a copy into a part of it, or from a plain tensor, can
corrupt it. Only a whole tensor is ever copied, and only from one of its own format.
"""

from collections.abc import Sequence
from importlib import import_module

import torch

from eplb.core import InvalidArgumentError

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
