"""torch.npu's streams, events and graphs, with their real signatures. `python_npu` gives them tensors.

Queued work does not happen until something waits for it, as late as a real device could run it. So a missing wait
shows as a wrong result. Each thread has a default stream of its own, so that threads can stand for ranks.
"""

import threading
import time
from collections import Counter
from contextlib import contextmanager

import torch

_thread = threading.local()
_lock = threading.RLock()


@contextmanager
def counting():
    """Counts this thread's `(kind, operation)`; the kinds are "launch", "sync" and "ai_cpu"."""
    _thread.seen = Counter()
    try:
        yield _thread.seen
    finally:
        _thread.seen = None


def total(seen, kind):
    return sum(times for (found, _), times in seen.items() if found == kind)


def note(kind, operation):
    if getattr(_thread, "seen", None) is not None:
        _thread.seen[kind, operation] += 1
    if kind == "sync" and is_current_stream_capturing():
        raise RuntimeError(f"{operation} syncs with the host during a capture")


class Stream:
    def __init__(self, device=None, priority=0, **kwargs):
        self._work, self._done, self.graph = [], 0, None

    def queue(self, work):
        with _lock:
            (self._work if self.graph is None else self.graph.work).append(work)

    def run(self, position=None):
        with _lock, torch.inference_mode():
            while self._done < (len(self._work) if position is None else position):
                work, self._work[self._done] = self._work[self._done], None
                self._done += 1
                work()

    def wait_event(self, event):
        self.queue(lambda: event._stream.run(event._position))

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return self._done == len(self._work)

    def synchronize(self):
        note("sync", "synchronize")
        self.run()


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._timing = enable_timing

    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._position, self._time = len(self._stream._work), time.perf_counter()

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return self._stream._done >= self._position

    def synchronize(self):
        note("sync", "event")
        self._stream.run(self._position)

    def elapsed_time(self, end_event):
        assert self._timing and end_event.query()
        return (end_event._time - self._time) * 1e3


class NPUGraph:
    def __init__(self):
        self.work = []

    def replay(self):
        note("launch", "graph")
        for work in self.work:
            current_stream().queue(work)


@contextmanager
def graph(npu_graph):
    current_stream().synchronize()
    current_stream().graph = npu_graph
    try:
        yield
    finally:
        current_stream().graph = None


def is_current_stream_capturing():
    return current_stream().graph is not None


def current_stream(device=None):
    if getattr(_thread, "stream", None) is None:
        _thread.stream = Stream()
    return _thread.stream


@contextmanager
def stream(stream):
    assert getattr(_thread, "device", None) is not None, "a thread must set its device first"
    outer, _thread.stream = current_stream(), stream
    try:
        yield
    finally:
        _thread.stream = outer


def synchronize(device=None):
    current_stream().synchronize()


def set_device(device):
    _thread.device = device


def get_device_name(device=None):
    return "Python stand-in"


def current_device():
    return 0


def device_count():
    return 1


def is_available():
    return True
