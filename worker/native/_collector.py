"""Counting the tokens that one layer routes to each expert."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from eplb.core import InvalidArgumentError

from .._device import device_api, resolve_device
from ._router import choose_kernels, count
from ._tables import Tally, prepared_ones

_TIMINGS_KEPT = 16
_LAYERS_PER_BLOCK = 128


class CounterBlock:
    """Many layers' counters as the rows of one tensor, so that a step reads and clears them in two launches.

    Rows are handed out when collectors are made, since moving them at attach would break a graph captured before.
    """

    def __init__(self, experts: int, device: torch.device) -> None:
        self.bins = torch.zeros(_LAYERS_PER_BLOCK, experts + 2, dtype=torch.int32, device=device)
        self.used = 0


_open_blocks: weakref.WeakValueDictionary[tuple[int, int, torch.device], CounterBlock] = weakref.WeakValueDictionary()


class LayerCounters:
    """The state behind a collector."""

    def __init__(self, num_experts: int, device: str | torch.device = "cpu") -> None:
        if num_experts < 1:
            raise InvalidArgumentError(f"num_experts is {num_experts}; expected at least 1.")
        place = resolve_device(device)
        block = _open_blocks.get(key := (threading.get_ident(), num_experts, place))
        with torch.inference_mode(False):
            if block is None or block.used == _LAYERS_PER_BLOCK:
                block = _open_blocks[key] = CounterBlock(num_experts, place)
            self.block, self.row = block, block.used
            block.used += 1
            self.bins = block.bins[self.row].zero_()
            self.counts = self.bins[1:-1]
        self.ones, self.kernels = prepared_ones(place), choose_kernels(place)
        self._api = device_api(self.counts.device)
        self.timings: deque[tuple[int, Any, Any]] = deque(maxlen=_TIMINGS_KEPT)

    def tally(self, valid: torch.Tensor | None) -> Tally:
        if valid is not None and not valid.ndim and valid.dtype is torch.bool:
            return Tally(self.bins, enabled=valid)  # one flag for all tokens, and not their number
        return Tally(self.bins, False, valid)

    def now(self) -> Any:
        if not self._api:
            return time.perf_counter()
        event = self._api.Event(enable_timing=True)
        event.record()
        return event

    def take_timings(self) -> tuple[int, float]:
        """Rows and seconds of the timed blocks that have finished since the last call."""
        rows, seconds = 0, 0.0
        while self.timings:
            timed, began, ended = self.timings.popleft()
            if not self._api or ended.query():
                rows += timed
                seconds += began.elapsed_time(ended) / 1e3 if self._api else ended - began
        return rows, seconds


def counter_runs(layers: Sequence[LayerCounters]) -> list[tuple[slice, torch.Tensor]]:
    """The layers' bins as few tensors `[layers, bins]`, each with the layers that it covers. Usually there is one."""
    breaks = [
        index
        for index, layer in enumerate(layers)
        if not index or layer.block is not layers[index - 1].block or layer.row != layers[index - 1].row + 1
    ]
    with torch.inference_mode(False):
        return [
            (slice(first, end), layers[first].block.bins[layers[first].row :][: end - first])
            for first, end in zip(breaks, [*breaks[1:], len(layers)], strict=True)
        ]


class ExpertLoadCollector:
    """One layer's token counts. Keep it on the MoE module as `expert_load_collector`."""

    def __init__(self, num_experts: int, device: str | torch.device = "cpu") -> None:
        self.state = LayerCounters(num_experts, device)

    def collect(self, expert_ids: torch.Tensor, valid: torch.Tensor | None = None) -> None:
        """Count `expert_ids` `[tokens, top_k]`, without a host sync.

        Ids out of range are left out, and so are the tokens where `valid` `[tokens]` is false. `valid` may also be
        one integer on the device, of shape `[]`: the number of leading tokens that are real.
        """
        state = self.state
        count(state.kernels, expert_ids, state.tally(valid), state.ones)

    @contextmanager
    def timed(self, rows: int) -> Iterator[None]:
        """Time the experts' work on `rows` routed tokens, so that the scheduler knows what balance is worth.

        Optional, and not for use inside a captured or compiled graph.
        """
        began = self.state.now()
        yield
        self.state.timings.append((rows, began, self.state.now()))
