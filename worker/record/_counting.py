"""Taking each step's counts on the forward thread. It only fills rows; the daemon thread adds them up."""

import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from eplb.wire import PHASES
from eplb.worker._device import Device
from eplb.worker._engine import Engine

BLOCK_STEPS = 16
_MOST_BLOCKS = 8
_PHASE_CODES = {None: 0} | {phase: code for code, phase in enumerate(PHASES, 1)}


@dataclass
class CountBuffer:
    """A block of consecutive steps within one window."""

    counts: torch.Tensor  # [steps, layers, experts]
    rows: tuple[torch.Tensor, ...]  # its views, made once
    index: int = 0  # of the window
    start: int = 0  # the position of its first step in the window
    phases: list[int] = field(default_factory=list)  # one for each step so far
    steps: int = 0  # those that were counted
    seconds: list[float] = field(default_factory=list)  # since the step before, for each of those
    closed: Any = None  # the event after its last count

    @property
    def end(self) -> int:
        return self.start + len(self.phases)


class CountWindows:
    """The forward thread fills one block while the daemon thread downloads and clears the others."""

    def __init__(self, engine: Engine, device: Device, interval: int) -> None:
        self._engine, self._device, self.interval = engine, device, interval
        self._steps = min(BLOCK_STEPS, interval)
        shape = (self._steps, len(engine.start_layout), engine.num_experts)
        blocks = min(2 * -(-interval // self._steps), _MOST_BLOCKS)
        self._blocks = [
            CountBuffer(each, each.unbind()) for each in (device.zeros(shape, torch.int32) for _ in range(blocks))
        ]
        self.open, self._free = self._blocks[0], deque(self._blocks[1:])
        self._host = None if device.is_host else device.pinned(shape, torch.int32)
        self.skipped = 0
        self._last_step: float | None = None
        self.forget()

    @property
    def awaits_download(self) -> bool:
        return len(self._free) + 1 < len(self._blocks)

    def forget(self) -> None:
        """Drop the counts that are still on the device. The window ends on time, or pauses could stop all reports."""
        with torch.inference_mode():
            self._engine.take_counts(None)
        # The free ones too, since a sleep may have left anything in them.
        for block in (self.open, *self._free):
            block.counts.zero_()
        self.open.steps, self._last_step = 0, None

    def end_step(self, count: bool, phase: str | None = None) -> CountBuffer | None:
        """Returns the block that this step fills, which belongs to the daemon thread until `give_back`."""
        block, now = self.open, time.perf_counter()
        self._engine.take_counts(block.rows[len(block.phases)] if count else None)
        block.phases.append(_PHASE_CODES[phase])
        block.steps += count
        if count and self._last_step is not None:
            block.seconds.append(now - self._last_step)
        self._last_step = now
        end = block.end
        if len(block.phases) < self._steps and end < self.interval:
            return None
        handed = bool(self._free)
        if handed:
            block.closed = self._device.mark()
            following = self._free.popleft()
        else:
            self.skipped += end == self.interval
            following = block
            block.counts.zero_()
        following.index, following.start = block.index + end // self.interval, end % self.interval
        following.phases, following.steps, following.seconds = [], 0, []
        self.open = following
        return block if handed else None

    def so_far(self) -> CountBuffer:
        """The open block as it is now, for a report that was asked for from outside."""
        block = self.open
        return replace(block, phases=block.phases[:], seconds=block.seconds[:], closed=self._device.mark())

    def download(self, block: CountBuffer) -> np.ndarray:
        """`[steps, layers, experts]`, valid until the next download or `give_back`."""
        if self._host is None:
            return block.counts.numpy()[: len(block.phases)]
        with self._device.side(after=block.closed):
            self._host.copy_(block.counts, non_blocking=True)
        self._device.finish()
        return self._host.numpy()[: len(block.phases)]

    def give_back(self, block: CountBuffer) -> None:
        try:
            with self._device.side(after=block.closed):
                block.counts.zero_()
            self._device.finish()
        finally:
            self._free.append(block)
