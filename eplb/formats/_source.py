"""Turning a file into text or plain data, by its content, within the size limits and without executing any of it."""

import codecs
import io
import json
import math
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from eplb.core import FormatError, InvalidArgumentError

# A recording of 1,000 steps x 61 layers x 256 experts is 62 MB and 16 million counts.
MAX_BYTES = 1 << 30
MAX_COUNTS = 1 << 28

_LARGEST_COUNT = 2.0**53
_NPY = b"\x93NUMPY"
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_UNPACK = "it is compressed. Unpack it first."
_FOREIGN = {
    b"\x1f\x8b": _UNPACK,
    b"\x28\xb5\x2f\xfd": _UNPACK,
    b"\xfd7zXZ": _UNPACK,
    b"\xd0\xcf\x11\xe0": "it is a spreadsheet. Save it as CSV.",
    b"PAR1": "it is a Parquet file. Save it as CSV.",
    b"version https://git-lfs": "it is a Git LFS pointer, not the data. Run `git lfs pull`.",
}


@contextmanager
def reading(path: str | Path) -> Iterator[Path]:
    """Name the file in whatever goes wrong while it is read."""
    try:
        yield Path(path)
    except (FormatError, InvalidArgumentError) as error:
        raise FormatError(f"cannot read {path}: {error}") from error
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error


def check_bytes(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise FormatError(
            f"it is too large: it holds more than the size limit of {limit >> 20} MiB. Use a smaller one."
        )


def check_shape(shape: tuple[int, ...]) -> None:
    """Refuse before allocating: a few bytes can describe an enormous array."""
    if math.prod(shape) > MAX_COUNTS:
        raise FormatError(
            f"it is too large: {' x '.join(map(str, shape))} values is past the limit of {MAX_COUNTS:,}. "
            "Check its ids, or record fewer steps."
        )


def read_content(path: Path, limit: int = MAX_BYTES) -> Any:
    """The file's text as a `str`; or, of a binary file, its array or its dict of arrays."""
    check_bytes(path.stat().st_size, limit)
    with open(path, "rb") as file:
        # A pipe has no size until it is read.
        data = file.read() if path.is_file() else file.read(limit + 1)
    check_bytes(len(data), limit)
    if data.startswith(_NPY):
        return _npy(data)
    if data.startswith(b"PK\x03\x04"):
        return _archive(data, limit)
    if re.match(rb"\x80[\x02-\x05]", data):
        return _torch(data)
    if data[4:10] == b'\0\0\0\0{"':
        raise FormatError("it is a safetensors file. For TensorRT-LLM's statistics, give their folder.")
    for mark, reason in _FOREIGN.items():
        if data.startswith(mark):
            raise FormatError(reason)
    return _text(data)


def read_object(path: Path, limit: int = MAX_BYTES) -> dict[str, Any]:
    """The file's JSON object, or an empty one if it holds something else."""
    text = read_content(path, limit)
    return parse_json(text) if isinstance(text, str) and re.match(r"\s*\{", text) else {}


def is_json(text: str) -> bool:
    return bool(re.match(r'\s*(\{|\[\s*([-\d\[\]{"]|$))', text))


def parse_json(text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or not text.rstrip().endswith(("}", "]"))
        raise FormatError(
            f"its JSON is {'truncated' if cut else 'invalid'} at line {error.lineno + first_line - 1}, "
            f"column {error.colno} ({error.msg}). Copy or record it again."
        ) from error
    except FormatError:
        raise
    except (RecursionError, ValueError) as error:
        raise FormatError("its JSON is nested too deeply or has an enormous number.") from error


def unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """A mapping with its names in lower case. A repeated name would silently hide one of its values."""
    mapping = {}
    for key, value in pairs:
        name = key.strip().lower() if isinstance(key, str) else key
        if name in mapping:
            raise FormatError(f"it is ambiguous: the key {key!r} appears twice. Keep one.")
        mapping[name] = value
    return mapping


def as_numbers(value: Any, name: str) -> np.ndarray:
    """A rectangular numeric array from an array or nested lists."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FormatError(f"{name} is ragged: {_ragged(value)}. Give every row one length.") from error
    if array.dtype.kind in "US":
        try:
            return array.astype(np.float64)
        except ValueError as error:
            raise FormatError(f"{name} holds something that is not a number: it has text.") from error
    if array.dtype.kind not in "iuf":
        raise FormatError(f"{name} holds something that is not a number, such as null, true or an enormous integer.")
    return array


def as_counts(value: Any, name: str) -> np.ndarray:
    """`[steps, layers, experts]` of finite numbers, zero or more."""
    counts = as_numbers(value, name)
    if counts.ndim not in (2, 3) or not counts.size:
        raise FormatError(f"{name} has shape {counts.shape}; expected [layers, experts] or [steps, layers, experts].")
    if not (counts.min() >= 0 and float(counts.max()) <= _LARGEST_COUNT):
        where = np.argwhere(~((counts >= 0) & (counts.astype(np.float64) <= _LARGEST_COUNT)))[0].tolist()
        count = counts[tuple(where)]
        kind = "a negative count" if count < 0 else "NaN" if np.isnan(count) else "an infinite or enormous count"
        raise FormatError(f"{name} has {kind} at {where}: {count}. A counter may have overflowed; record it again.")
    return counts.reshape(-1, *counts.shape[-2:])


def as_ids(value: Any, name: str) -> np.ndarray:
    array = as_numbers(value, name)
    wrong = (array > MAX_COUNTS) | (array < -MAX_COUNTS) | (array != np.round(array))
    if wrong.any():
        raise FormatError(f"{name} holds {array[wrong].flat[0]}, which is not a whole number of a plausible size.")
    return array.astype(np.int64)


def as_count(value: Any, name: str, least: int = 1) -> int:
    number = as_ids(value, name) if value is not None else None
    if number is None or number.ndim or number < least:
        raise FormatError(f"{name} is missing or wrong: expected one whole number, {least} or more.")
    return int(number)


def check_version(document: Mapping[str, Any], newest: int) -> None:
    version = as_count(document.get("version"), "version")
    if version > newest:
        raise FormatError(f"it has format version {version}, and this eplb reads up to {newest}. Upgrade eplb.")


def _ragged(rows: Any) -> str:
    def length(row: Any) -> int | None:
        return len(row) if isinstance(row, list | tuple) else None

    level = [("", rows)]
    while level := [(f"{at}[{index}]", row) for at, outer in level if length(outer) for index, row in enumerate(outer)]:
        first_at, first = level[0]
        for at, row in level:
            if length(row) != length(first):
                return f"row {at} has {length(row) or 0} values but row {first_at} has {length(first) or 0}"
    return "its rows differ in length"


def _text(data: bytes) -> str:
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    # Only titles can hold letters outside ASCII, so their encoding does not matter.
    text = data.decode(encoding, errors="replace")
    if "\0" in text:
        raise FormatError("it is a binary file in no format that eplb knows, or it is damaged.")
    if not text.strip():
        raise FormatError("it is empty.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _npy(data: bytes) -> np.ndarray:
    file = io.BytesIO(data)
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
    except Exception as error:  # numpy passes on whatever its tokenizer raises
        raise FormatError(f"its .npy header is truncated or damaged ({error}).") from error
    if dtype.hasobject:
        raise FormatError("it holds pickled Python objects, which eplb never loads. Save a plain numeric array.")
    check_shape(shape)
    try:
        array = np.frombuffer(data, dtype, math.prod(shape), file.tell())
        return array.reshape(shape, order="F" if fortran else "C")
    except ValueError as error:
        raise FormatError(f"it is truncated: an array of shape {shape} is cut short. Copy it again.") from error


def _archive(data: bytes, limit: int) -> Any:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            check_bytes(sum(member.file_size for member in members), limit)
            if any(member.filename.endswith("data.pkl") for member in members):
                return _torch(data)
            if not all(member.filename.endswith(".npy") for member in members):
                raise FormatError("it is a spreadsheet or a zip archive. Save it as CSV, or unpack it.")
            return unique_keys([(member.filename[:-4], _npy(archive.read(member))) for member in members])
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise FormatError(f"it is truncated or damaged ({error}). Copy or record it again.") from error


def _torch(data: bytes) -> Any:
    import torch

    # A pickle can refer to one list or tensor many times over, so each is converted once and counted every time.
    done: dict[int, tuple[Any, int]] = {}

    def plain(value: Any) -> tuple[Any, int]:
        """`value` with arrays for its tensors, and how many numbers it unfolds to."""
        if not isinstance(value, torch.Tensor | dict | list | tuple):
            return value, 1
        if id(value) not in done:
            if isinstance(value, torch.Tensor):
                check_shape((value.numel(),))
                array = (value.double() if value.is_floating_point() else value).detach().to_dense().numpy()
                done[id(value)] = array, array.size
            else:
                parts = [plain(item) for item in (value.values() if isinstance(value, dict) else value)]
                items, size = [item for item, _ in parts], 1 + sum(size for _, size in parts)
                check_shape((size,))
                done[id(value)] = dict(zip(value, items, strict=True)) if isinstance(value, dict) else items, size
        return done[id(value)]

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            content, _ = plain(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except FormatError:
        raise
    except pickle.UnpicklingError as error:
        raise FormatError(
            "it is a pickle of more than tensors and plain data, and loading it could run code. "
            "Save the counts alone, with torch.save or numpy.save."
        ) from error
    except Exception as error:  # torch raises many kinds for a damaged file
        raise FormatError(f"it is truncated or damaged ({str(error).partition('.')[0]}).") from error
    if not isinstance(content, np.ndarray | dict | list):
        raise FormatError("it holds neither a tensor nor a dict of tensors.")
    return content
