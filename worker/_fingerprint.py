"""Whether two tensors hold the same bytes, found on their own device at the speed of its memory."""

from collections.abc import Sequence
from hashlib import blake2b
from math import isqrt

import torch

from ._rows import as_bits

_WORD = 8
_FEW_BYTES = 4096  # these are cheaper to download than to sum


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
    return [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), data[whole:]]


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[int]:
    """A number of 56 bits for each, whatever its strides. Host sync: one download for each device."""
    summaries, found = [_summary(tensor) if tensor.numel() else [] for tensor in tensors], [0] * len(tensors)
    for device in {summary[0].device for summary in summaries if summary}:
        here = [index for index, summary in enumerate(summaries) if summary and summary[0].device == device]
        data, start = torch.cat([piece for index in here for piece in summaries[index]]).cpu().numpy(), 0
        for index in here:
            end = start + sum(map(len, summaries[index]))
            found[index], start = int.from_bytes(blake2b(data[start:end].data, digest_size=7).digest(), "little"), end
    return found
