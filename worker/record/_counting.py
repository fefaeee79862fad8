"""Gathering the layers' counts into windows, on the device."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from eplb.worker._device import Device
from eplb.worker._engine import Engine

# Single steps that a report carries, for the variance between steps.
_SAMPLES = 8


@dataclass
class CountBuffer:
    counts: torch.Tensor  # [1 + samples, layers, experts]: the total, then the single steps
    index: int = 0
    steps: int = 0
    step_seconds: float = 0.0
    closed: Any = None  # the event after its last count
    with_daemon: bool = False


class CountWindows:
    """Two buffers: the forward thread fills one while the daemon thread downloads the other."""

    def __init__(self, engine: Engine, device: Device, interval: int) -> None:
        self._engine, self._device, self._interval = engine, device, interval
        samples = min(_SAMPLES, interval)
        shape = (1 + samples, len(engine.start_layout), engine.num_experts)
        self.open, self._other = (CountBuffer(device.zeros(shape, torch.int64)) for _ in range(2))
        self._host = device.pinned(shape, torch.int64)
        self._sample_at = {sample * interval // samples: 1 + sample for sample in range(samples)}
        self.skipped = 0
        self._position = 0
        self.forget()

    @property
    def awaits_download(self) -> bool:
        return self._other.with_daemon

    def forget(self) -> None:
        """Drop what the open window has counted. It still ends on time, or frequent pauses would stop all reports."""
        with torch.inference_mode():
            self._engine.take_counts(None)
        self._clear()

    def _clear(self) -> None:
        self.open.counts.zero_()
        self.open.steps, self._timed_from, self._began = 0, self._position, time.perf_counter()

    def _begin(self, index: int) -> None:
        self.open.index, self._position = index, 0
        self._clear()

    def end_step(self, count: bool, phase: str | None = None) -> CountBuffer | None:
        """Returns the window that this step closes, which belongs to the daemon thread until it is downloaded."""
        window = self.open
        sample = self._sample_at.get(self._position)
        self._engine.take_counts(window.counts[sample or 0] if count else None)
        if count and sample:
            window.counts[0].add_(window.counts[sample])
        window.steps += count
        self._position += 1
        if self._position < self._interval:
            return None
        if self._other.with_daemon:
            self.skipped += 1
            self._begin(window.index + 1)
            return None
        window.step_seconds = (time.perf_counter() - self._began) / (self._interval - self._timed_from)
        window.closed, window.with_daemon = self._device.mark(), True
        self.open, self._other = self._other, window
        self._begin(window.index + 1)
        return window

    def so_far(self) -> CountBuffer:
        return replace(self.open, closed=self._device.mark())

    def download(self, window: CountBuffer) -> np.ndarray:
        with self._device.side(after=window.closed):
            self._host.copy_(window.counts, non_blocking=True)
        self._device.finish()
        counts = self._host.numpy()
        # Most counts fit a byte or two, and reports are the bulk of the scheduler's traffic.
        return counts.astype(np.min_scalar_type(counts.max()))
