"""How much a file may hold, and stand for. Each limit is checked before the memory is taken."""

import math

from eplb.core import FormatError

# A recording of 1,000 steps x 61 layers x 256 experts is 62 MB and 16 million counts.
MAX_BYTES = 1 << 30
MAX_COUNTS = 1 << 28
MAX_LAYERS = 4096
MAX_EXPERTS = 65536
# Up to these sizes, which no published model passes, a file may leave out any layers and experts.
USUAL_LAYERS = 200
USUAL_EXPERTS = 2048

_FREE_COUNTS = 1 << 24
_COUNTS_PER_VALUE = 1024


def check_bytes(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise FormatError(
            f"it is too large: it holds more than the size limit of {limit >> 20} MiB. Use a smaller one."
        )


def check_shape(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_COUNTS:
        raise FormatError(
            f"it is too large: {' x '.join(map(str, shape))} values is past the limit of {MAX_COUNTS:,}. "
            "Check its ids, or record fewer steps."
        )


def check_dimensions(shape: tuple[int, ...]) -> None:
    """Of `[steps, layers, experts]`."""
    check_shape(shape)
    if shape[1] > MAX_LAYERS or shape[2] > MAX_EXPERTS:
        raise FormatError(
            f"it is too large: {shape[1]} layers of {shape[2]} experts is past the limit of {MAX_LAYERS} layers and "
            f"{MAX_EXPERTS} experts. Check its ids and the order of its axes."
        )


def check_density(shape: tuple[int, int, int], named: int, experts_known: bool = False) -> None:
    """A few large ids can stand for an enormous `[steps, layers, experts]`. The file itself holds `named` values."""
    steps, layers, experts = shape
    unusual = layers > USUAL_LAYERS or (experts > USUAL_EXPERTS and not experts_known)
    if (unusual and layers * experts > 8 * named) or math.prod(shape) > max(_FREE_COUNTS, _COUNTS_PER_VALUE * named):
        raise FormatError(
            f"it is too large for what it holds: its {named:,} values would be spread over {steps} x {layers} x "
            f"{experts} steps, layers and experts. Check its ids, which count from 0."
        )


def check_unfolded(values: int, file_bytes: int) -> None:
    """A saved tensor can repeat one stored number any number of times, and so can a pickled list."""
    check_shape((values,))
    if values > max(_FREE_COUNTS, 16 * file_bytes):
        raise FormatError(
            f"it is too large for what it holds: its {file_bytes:,} bytes stand for {values:,} values. "
            "Save plain, contiguous tensors."
        )
