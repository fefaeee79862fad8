"""Ranks that count and report with the real code, stepped by hand beside a real job. No threads and no sockets."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from eplb.core import contiguous_layout
from eplb.scheduler._job import Job
from eplb.wire import ShiftRequest
from eplb.wire._messages import decode, encode
from eplb.worker import Engine
from eplb.worker._counts import CountWindows, Identity, Reporter
from eplb.worker._device import Device
from eplb.worker._migration import Live

LAYERS, EXPERTS, RANKS, SLOTS = 2, 16, 4, 5


def rates(hot, tokens):
    """`[layers, experts]` in which the four experts from `hot` on take most tokens; even without `hot`."""
    shares = np.ones(EXPERTS) if hot is None else np.roll(np.where(np.arange(EXPERTS) < 4, 10.0, 1.0), hot)
    return np.tile(shares / shares.sum() * tokens, (LAYERS, 1))


class CountingEngine(Engine):
    num_experts, mode = EXPERTS, "a2a"

    def __init__(self, ranks=RANKS, slots=SLOTS):
        self.start_layout = contiguous_layout(LAYERS, EXPERTS, ranks, slots)
        self.counts = torch.zeros(LAYERS, EXPERTS, dtype=torch.int32)
        self._slots = torch.zeros(LAYERS, slots, 1)

    def weights(self, layer):
        return {"w": self._slots[layer]}

    def take_counts(self, into):
        if into is not None:
            into.add_(self.counts)
        self.counts.zero_()

    def prepare(self, layout, layers):
        return layout

    def install(self, tables):
        self.layout = tables


class CountingRanks:
    """Plans are committed at once."""

    def __init__(self, interval=64, seed=0):
        self.job, self.rng = Job(), np.random.default_rng(seed)
        self.state = self.job.state
        self.engines = [CountingEngine() for _ in range(RANKS)]
        staging = SimpleNamespace(bytes_moved=0, expert_bytes=0, transfer_seconds=0.0)
        self.reporters = [
            Reporter(
                CountWindows(engine, Device(torch.device("cpu")), interval), engine, staging, Identity(rank, seed, 1, 1)
            )
            for rank, engine in enumerate(self.engines)
        ]
        self.live = Live(self.engines[0].start_layout)
        self.steps, self.reports, self.planned_at = [], [], []
        for rank in range(RANKS):
            self.state.roster.join(rank, RANKS, 0.0)

    def step(self, load, phase=None):
        """`load` and `phase` are for every rank, or lists with one for each. A rank whose load is None idles."""
        loads, phases = (each if isinstance(each, list) else [each] * RANKS for each in (load, phase))
        counts = [self.rng.poisson(rates(None, 0) if each is None else each) for each in loads]
        self.steps.append(sum(counts))
        for rank, (engine, reporter) in enumerate(zip(self.engines, self.reporters, strict=True)):
            engine.counts += torch.from_numpy(counts[rank])
            if block := reporter.windows.end_step(loads[rank] is not None, phases[rank]):
                self.upload(reporter.after_block(block, self.live))
        self.decide()

    def profile(self, rank):
        reporter = self.reporters[rank]
        self.upload(reporter.so_far(reporter.windows.so_far(), self.live))

    def upload(self, report):
        if report:
            self.reports.append(report)
            # The real clock would price moves by how fast the test runs.
            self.job.receive(report.rank, decode(encode(replace(report, step_seconds=0.0))), len(self.steps))

    def decide(self):
        for instruction in decode(encode(self.job.decide(len(self.steps)))):
            if isinstance(instruction, ShiftRequest):
                for reporter in self.reporters:
                    self.upload(reporter.on_request(instruction))
                self.decide()
            elif instruction.base_version == self.live.version:
                self.live = Live(instruction.layout, self.live.version + 1)
                self.planned_at.append(len(self.steps))
        assert not self.state.decisions["error"] and not self.state.roster.bad_messages
