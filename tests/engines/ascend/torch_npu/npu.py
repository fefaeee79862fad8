"""`torch.npu` for one process, on the streams of `stand_in_npu`: queued work happens only when something waits."""

import os
import threading
import types
import weakref
from contextlib import contextmanager, nullcontext

import stand_in_npu

from torch_npu.absent import stand_in

CHIP = os.environ.get("SHIM_CHIP", "A2")
_MEMORY = 64 << 30
_streams, _thread = weakref.WeakSet(), threading.local()
config = types.SimpleNamespace(allow_internal_format=False)
matmul = types.SimpleNamespace(cube_math_type=0, allow_hf32=False)
NPUGraph, memory = stand_in_npu.NPUGraph, stand_in(__name__, "memory")


class Stream(stand_in_npu.Stream):
    def __init__(self, device=None, priority=0, **kwargs):
        super().__init__()
        self.device, self.npu_stream = device, id(self)
        _streams.add(self)

    def wait_event(self, event):
        other, position = event._stream, event._position  # the engine records its events again and again
        self.queue(lambda: other.run(position))

    def record_event(self, event=None):
        return super().record_event(event or Event())

    def __enter__(self):
        _thread.__dict__.setdefault("outer", []).append(current_stream())
        set_stream(self)

    def __exit__(self, *_):
        set_stream(_thread.outer.pop())


class Event(stand_in_npu.Event):
    def __init__(self, device=None, enable_timing=False, blocking=False, interprocess=False):
        super().__init__(enable_timing)
        self._stream, self._position = _default, 0

    def record(self, stream=None):
        super().record(stream or current_stream())

    def wait(self, stream=None):
        super().wait(stream or current_stream())


ExternalEvent = Event
_default = Stream()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return getattr(_thread, "stream", _default)


def set_stream(stream):
    _thread.stream = stream


@contextmanager
def stream(stream):
    with stream or nullcontext():
        yield


def synchronize(device=None):
    for each in list(_streams):
        each.run()


def get_soc_version():
    return {"A2": 220, "A3": 250, "A5": 260}[CHIP]


def get_device_name(device=None):
    return {"A2": "Ascend910B1", "A3": "Ascend910_9391", "A5": "Ascend950PR_9599"}[CHIP]


def get_device_properties(device=None):
    return types.SimpleNamespace(name=get_device_name(), total_memory=_MEMORY, cube_core_num=1, vector_core_num=1)


def _always(value):
    return lambda *_, **__: value


is_available = is_initialized = _always(True)
is_current_stream_capturing = _is_in_bad_fork = _always(False)
# Each process takes its own card for the first.
current_device = memory_allocated = max_memory_allocated = memory_reserved = _always(0)
device_count, mem_get_info, memory_stats = _always(16), _always((_MEMORY, _MEMORY)), _always({})
set_device = empty_cache = reset_peak_memory_stats = manual_seed_all = set_compile_mode = _always(None)
graph_pool_handle, device = _always(None), _always(nullcontext())
