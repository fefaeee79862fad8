"""Messages as msgpack. Decoding builds plain data and the types named here, and can run no code of the sender's."""

import math
import queue
import struct
from dataclasses import fields
from typing import Any

import msgpack
import numpy as np

from eplb.core import FormatError, InvalidArgumentError, ProtocolError, SchedulerError
from eplb.wire._protocol import MAX_ELEMENTS, MAX_FRAME_BYTES, Fault, Report, TaskPayload, TaskType

# Positions in these tables are on the wire: add only at their ends.
_ARRAY, _TASK_TYPE, _ERROR, _FIRST_RECORD = range(4)
_RECORDS = (TaskPayload, Report, Fault)
_ERRORS = (SchedulerError, InvalidArgumentError, ProtocolError, FormatError, queue.Empty, queue.Full)
_DTYPES = tuple(np.dtype(name) for name in ("u1", "<u2", "<u4", "<u8", "i1", "<i2", "<i4", "<i8", "<f4", "<f8", "?"))

_MAX_DIMENSIONS = 8
# One byte can become a Python object of fifty, so the frame limit alone does not bound memory.
_MAX_ITEMS = 1 << 20


def encode(message: object) -> bytes:
    try:
        frame: bytes = msgpack.packb(message, default=preencode)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"cannot send this message: {error}. Send plain data and numpy arrays.") from error
    if len(frame) > MAX_FRAME_BYTES:
        raise ProtocolError(f"a message of {len(frame)} bytes is past the limit of {MAX_FRAME_BYTES}.")
    return frame


def decode(frame: bytes | bytearray) -> Any:
    try:
        return _Decoder().unpack(frame)
    except (TypeError, ValueError, LookupError, OverflowError, struct.error, msgpack.UnpackException) as error:
        hint = " It looks like a pickle, which eplb never reads." if frame[:1] == b"\x80" else ""
        raise ProtocolError(f"malformed message: {str(error)[:200] or type(error).__name__}.{hint}") from error


def preencode(value: object) -> Any:
    """A form of `value` that msgpack only has to copy, for a message that goes to many ranks."""
    if isinstance(value, np.ndarray):
        return msgpack.ExtType(_ARRAY, _pack_array(value))
    if isinstance(value, np.bool_ | np.integer | np.float16 | np.float32):
        return value.item()
    if isinstance(value, TaskType):
        return msgpack.ExtType(_TASK_TYPE, bytes([value.value]))
    if isinstance(value, Exception):
        code = _ERRORS.index(type(value)) if type(value) in _ERRORS else 0
        return msgpack.ExtType(_ERROR, bytes([code]) + str(value).encode(errors="replace"))
    for code, record in enumerate(_RECORDS, _FIRST_RECORD):
        if isinstance(value, record):
            return msgpack.ExtType(code, encode({spec.name: getattr(value, spec.name) for spec in fields(record)}))
    raise TypeError(f"a {type(value).__name__} has no wire form")


def _pack_array(array: np.ndarray) -> bytes:
    if array.dtype not in _DTYPES or array.ndim > _MAX_DIMENSIONS:
        raise TypeError(f"an array of {array.dtype} with {array.ndim} dimensions has no wire form")
    wire = array.dtype
    # Counts and expert ids are small numbers in wide types; this makes a report four to eight times shorter.
    if wire.kind in "iu" and array.size and array.min() >= 0:
        wire = np.min_scalar_type(int(array.max()))
    header = struct.pack(f"<3B{array.ndim}I", _DTYPES.index(array.dtype), _DTYPES.index(wire), array.ndim, *array.shape)
    return header + array.astype(wire, copy=False).tobytes()


class _Decoder:
    """Decodes one frame within a budget of items and array elements."""

    def __init__(self) -> None:
        self._items = 0
        self._elements = 0
        self._in_record = False

    def unpack(self, data: bytes | bytearray) -> Any:
        limit = min(len(data), _MAX_ITEMS // 16)
        return msgpack.unpackb(
            data,
            ext_hook=self._extension,
            list_hook=self._count,
            object_hook=self._count,
            max_array_len=limit,
            max_map_len=limit,
            strict_map_key=False,
        )

    def _count(self, container: Any) -> Any:
        self._items += len(container) + 1
        if self._items > _MAX_ITEMS:
            raise ValueError(f"it has more than {_MAX_ITEMS} items")
        return container

    def _extension(self, code: int, data: bytes) -> object:
        if code == _ARRAY:
            return self._array(data)
        if code == _TASK_TYPE:
            return TaskType(data[0])
        if code == _ERROR:
            return _ERRORS[data[0]](data[1:].decode())
        if self._in_record or not 0 <= code - _FIRST_RECORD < len(_RECORDS):
            raise ValueError(f"unknown or misplaced type {code}")
        self._in_record = True
        values = self.unpack(data)
        self._in_record = False
        record = _RECORDS[code - _FIRST_RECORD]
        # Fields that a later release adds are skipped, so that ranks and scheduler can be upgraded apart.
        return record(**{spec.name: values[spec.name] for spec in fields(record) if spec.name in values})

    def _array(self, data: bytes) -> np.ndarray:
        dtype, wire, dimensions = struct.unpack_from("<3B", data)
        shape = struct.unpack_from(f"<{dimensions}I", data, 3)
        self._elements += math.prod(shape)
        if dimensions > _MAX_DIMENSIONS or self._elements > MAX_ELEMENTS:
            raise ValueError(f"its arrays are past the limit of {MAX_ELEMENTS} elements")
        if wire != dtype and _DTYPES[wire].kind != "u":
            raise ValueError("an array's types disagree")
        return np.frombuffer(data, _DTYPES[wire], offset=3 + 4 * dimensions).reshape(shape).astype(_DTYPES[dtype])
