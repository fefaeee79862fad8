"""Ranks that count and report with the real code, stepped by hand beside a real job. No threads and no sockets."""

from types import SimpleNamespace

import numpy as np
import torch

from eplb.core import contiguous_layout
from eplb.scheduler._job import Job
from eplb.wire import TaskType
from eplb.wire._codec import decode, encode
from eplb.worker import Engine
from eplb.worker._device import Device
from eplb.worker.agree import Live
from eplb.worker.record import CountWindows, Identity, Reporter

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
                self.profile(rank, {"window": block, "live": self.live})
        self.decide()

    def profile(self, rank, data):
        if report := self.reporters[rank].answer(data, self.live):
            self.reports.append(report)
            # The real clock would price moves by how fast the test runs.
            sent = decode(encode(type(report)(**vars(report) | {"step_seconds": 0.0})))
            self.job.receive(rank, sent, len(self.steps))

    def decide(self):
        self.job.decide(len(self.steps))
        while self.job.outbox:
            payload = decode(encode(self.job.outbox.pop(0)))
            if payload.task_type is TaskType.PROFILE:
                for rank in range(RANKS):
                    self.profile(rank, payload.data)
                self.job.decide(len(self.steps))
            elif payload.data["base_version"] == self.live.version:
                self.live = Live(payload.data["layout"], self.live.version + 1)
                self.planned_at.append(len(self.steps))
        assert not self.state.decisions["error"] and not self.state.roster.bad_messages
