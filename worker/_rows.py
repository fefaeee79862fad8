"""An expert as bytes: a row of its tensors one after another, then a checksum. And a fingerprint, to compare two.

A tensor in one of Ascend's private formats, such as FRACTAL_NZ, does not have its bytes in the order of its strides.
A copy into a part of it, or from a plain tensor, can corrupt it. So only a whole one is copied, from one of its format.
"""

import zlib
from collections.abc import Sequence
from hashlib import blake2b
from importlib import import_module
from math import isqrt

import numpy as np
import torch

from eplb.core import InvalidArgumentError

from ._engine import Weights

_ALIGN = 64
_WORD = 8
_FEW_BYTES = 4096  # these are cheaper to download than to sum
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


def _summary(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The sums of the rows and of the columns of its words, laid out as a square, and the bytes that are left over."""
    data = as_bits(tensor).contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    if len(data) <= _FEW_BYTES:
        return [data]
    if data.storage_offset() % _WORD:
        data = data.clone()
    # Odd, since flipping the top bit of an even number of words would leave their sum as it was.
    width = isqrt(len(data) // _WORD) | 1
    whole = len(data) - len(data) % (width * _WORD)
    words = data[:whole].view(torch.int64).view(-1, width)
    return [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[whole:].clone()]


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A number for each tensor's bytes, whatever its strides, found at the speed of its device's memory. Host sync."""
    summaries, found = [_summary(tensor) if tensor.numel() else [] for tensor in tensors], [0] * len(tensors)
    for device in {summary[0].device for summary in summaries if summary}:
        here = [index for index, summary in enumerate(summaries) if summary and summary[0].device == device]
        data, start = torch.cat([piece for index in here for piece in summaries[index]]).cpu().numpy(), 0
        for index in here:
            end = start + sum(map(len, summaries[index]))
            found[index], start = int.from_bytes(blake2b(data[start:end].data, digest_size=7).digest(), "little"), end
    return found


def digest_of(parts: Sequence[int]) -> int:
    """One number for an expert, from the fingerprints of its tensors."""
    return int.from_bytes(blake2b(np.array(parts, np.int64).data, digest_size=7).digest(), "little")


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
        self.sizes = {name: part[0].nbytes for name, part in weights.items()}
        self.expert_bytes = sum(self.sizes.values())
        self.names, self._starts = sorted(weights), {}
        self._end = 0
        for name in self.names:
            self._starts[name] = self._end
            self._end += -(-weights[name][0].nbytes // _ALIGN) * _ALIGN
        self.size = self._end + _ALIGN

    def fits(self, weights: Weights) -> bool:
        return _describe(weights) == self.description

    def fingerprints(self, weights: Weights, slots: Sequence[int]) -> list[list[int]]:
        """Of each tensor in each of `slots`."""
        found, count = fingerprints([weights[name][slot] for slot in slots for name in self.names]), len(self.names)
        return [found[start : start + count] for start in range(0, len(found), count)]

    def row_fingerprints(self, weights: Weights, row: torch.Tensor) -> list[int]:
        return fingerprints([packed for _, _, packed in self.parts(weights, 0, row)])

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

    def _stamp_of(self, row: torch.Tensor, expert: int) -> tuple[torch.Tensor, int]:
        place = row[self._end + 8 : self._end + 16].view(torch.int64)
        return place, digest_of([*fingerprints([row[: self._end]]), expert])

    def stamp(self, row: torch.Tensor, expert: int) -> None:
        """Add its fingerprint. Unlike the checksum, that needs no copy on the host."""
        place, stamp = self._stamp_of(row, expert)
        place.copy_(torch.tensor([stamp], device="cpu"))

    def has_stamp(self, row: torch.Tensor, expert: int) -> bool:
        place, stamp = self._stamp_of(row, expert)
        return int(place.cpu()) == stamp
