"""The speed at which experts reach a rank: given with a unit, or in a file from `eplb bench transfer`."""

import json
import math
import re
from pathlib import Path
from typing import Any

from eplb.core import FormatError, InvalidArgumentError, atomic_write
from eplb.formats._source import check_version, read_object, reading

BANDWIDTH_VERSION = 1
BANDWIDTH_FORMAT = "eplb-bandwidth"

_AMOUNT = re.compile(
    r"(?P<number>[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*"
    r"(?:(?:(?P<prefix>[kmgt])(?P<binary>i)?)?(?P<unit>bits?|bytes?|b)(?P<rate>/s|/sec|ps)?)?",
    re.IGNORECASE,
)


def parse_bandwidth(text_or_path: str | Path) -> float:
    """Bytes per second from `25GB/s`, `200Gbit/s`, `1.5GiB/s`, a bare number of bytes per second, or a file."""
    text = str(text_or_path).strip()
    amount = None if isinstance(text_or_path, Path) else _AMOUNT.fullmatch(text)
    if amount is None:
        if not Path(text).exists():
            raise InvalidArgumentError(
                f"the bandwidth {text!r} is neither a rate nor a file. "
                "Give a rate such as 25GB/s or 200Gbit/s, or a file saved by `eplb bench transfer`."
            )
        return _read(text)
    value = _bytes(amount, "bandwidth")
    # No link is this slow, so a small bare number was meant in a unit that we cannot know.
    if not amount["unit"] and value < 1e6:
        raise InvalidArgumentError(f"the bandwidth {text} has no unit. Write {text}GB/s or {text}Gbit/s.")
    return value


def parse_bytes(text: str) -> int:
    """Bytes from `44MB`, `42MiB` or a bare number of bytes."""
    amount = _AMOUNT.fullmatch(text.strip())
    if amount is None or amount["rate"]:
        raise InvalidArgumentError(f"{text!r} is not a size. Give bytes, or a size such as 44MB or 42MiB.")
    return math.ceil(_bytes(amount, "size"))


def write_bandwidth(path: str | Path, bytes_per_second: float, **details: Any) -> None:
    """Save a measured rate. `details` say how it was measured; they are for people, and readers ignore them."""
    document = {
        "format": BANDWIDTH_FORMAT,
        "version": BANDWIDTH_VERSION,
        "bytes_per_second": _positive(bytes_per_second, "bandwidth"),
        "details": details,
    }
    with atomic_write(path) as file:
        file.write(json.dumps(document, indent=2).encode() + b"\n")


def _bytes(amount: re.Match[str], name: str) -> float:
    prefix, unit = amount["prefix"] or "", amount["unit"] or "B"
    if unit == "b" and not (prefix.isupper() and amount["rate"]):
        raise InvalidArgumentError(
            f"the {name} {amount[0]} could mean bits or bytes. Write GB for bytes, Gbit for bits."
        )
    scale = (1024 if amount["binary"] else 1000) ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0)
    bits = unit == "b" or unit.lower().startswith("bit")
    return _positive(float(amount["number"]) * scale / (8 if bits else 1), name)


def _positive(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e30:
        raise InvalidArgumentError(f"the {name} must be a finite number above zero, not {value!r}.")
    return float(value)


def _read(path: str) -> float:
    with reading(path) as file:
        document = read_object(file, limit=1 << 20)
        if document.get("format") != BANDWIDTH_FORMAT:
            raise FormatError("it is not a bandwidth file. Save one with `eplb bench transfer`.")
        check_version(document, BANDWIDTH_VERSION)
        return _positive(document.get("bytes_per_second"), "bandwidth")
