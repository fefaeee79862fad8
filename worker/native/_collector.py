"""Counting the tokens that one layer routes to each expert."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from eplb.core import InvalidArgumentError
from eplb.worker._device import device_api, resolve_device
from eplb.worker.native._routing import ROWS_PREPARED, prepared_ones

_TIMINGS_KEPT = 16


class LayerCounters:
    """The state behind a collector."""

    def __init__(self, num_experts: int, device: str | torch.device = "cpu") -> None:
        if num_experts < 1:
            raise InvalidArgumentError(f"num_experts is {num_experts}; expected at least 1.")
        with torch.inference_mode(False):
            self.counts = torch.zeros(num_experts, dtype=torch.int64, device=resolve_device(device))
        # scatter_add_ takes a source that is longer than its index, which saves making a view at every call.
        self.ones = prepared_ones(self.counts.device)
        self._api = device_api(self.counts.device)
        self.timings: deque[tuple[int, Any, Any]] = deque(maxlen=_TIMINGS_KEPT)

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
            count, began, ended = self.timings.popleft()
            if not self._api or ended.query():
                rows += count
                seconds += began.elapsed_time(ended) / 1e3 if self._api else ended - began
        return rows, seconds


class ExpertLoadCollector:
    """One layer's token counts. Keep it on the MoE module as `expert_load_collector`."""

    def __init__(self, num_experts: int, device: str | torch.device = "cpu") -> None:
        self.state = LayerCounters(num_experts, device)

    def collect(self, expert_ids: torch.Tensor, valid: torch.Tensor | None = None) -> None:
        """Count `expert_ids` `[tokens, top_k]`, without a host sync.

        Tokens where `valid` `[tokens]` is false are padding: they are left out, and their ids may be anything.
        """
        if valid is None:
            ids = expert_ids.ravel()
            ones = self.state.ones if ids.numel() <= ROWS_PREPARED else self.state.ones[:1].expand_as(ids)
            self.state.counts.scatter_add_(0, ids if ids.dtype is torch.int64 else ids.long(), ones)
        else:
            real = valid.bool().long().view(-1, *[1] * (expert_ids.dim() - 1)).expand_as(expert_ids)
            self.state.counts.scatter_add_(0, (expert_ids * real).flatten(), real.flatten())

    @contextmanager
    def timed(self, rows: int) -> Iterator[None]:
        """Time the experts' work on `rows` routed tokens, so that the scheduler knows what balance is worth.

        Optional, and not for use inside a captured or compiled graph.
        """
        began = self.state.now()
        yield
        self.state.timings.append((rows, began, self.state.now()))
