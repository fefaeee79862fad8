"""Seeded schedules of faults, on simulated ranks alone or with the scheduler's state machine.

python tests/simulation.py --schedules 1000000
python tests/simulation.py --schedules 10000 --scheduler
python tests/simulation.py --only "missed step"
"""

import argparse
import gc
import logging
import sys
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from simulated_ranks import RANK_FAULTS, Cluster, World, simulated

from eplb.core import SchedulerError, keep_slots
from eplb.planner import Plan
from eplb.scheduler._job import Job


class RestlessPlanner:
    """Always wants some other layout, so that plans chase and overtake each other."""

    min_gain, move_cost = 0.001, 0.0

    def __init__(self, world, *_, **__):
        self._world = world

    def __deepcopy__(self, memo):
        return self

    def plan(self, load, current, **_):
        layout = keep_slots(current, self._world.pick(self._world.layouts))
        # No gain makes it a plan that must be sent, whatever the back-off says.
        return Plan(layout, current, int((layout != current).sum()), 0.5, 0.5, None, 1.0)


class ScheduledWorld(World):
    """With the real `Job`, behind a network that loses, repeats and delays."""

    passes_with_faults, intervals = 30, (3, 4, 6)
    faults = {fault: rate / 5 for fault, rate in RANK_FAULTS.items()} | {
        "loss": 0.2,
        "repeat": 0.3,
        "delay": 0.6,
        "command": 0.06,
        "scheduler restart": 0.05,
        "engine restart": 0.01,
        "dead daemon thread": 0.01,
    }

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.start_scheduler()

    def start_scheduler(self):
        self.job = Job(make_planner=partial(RestlessPlanner, self))
        self.connect()

    def connect(self):
        for rank in self.cluster.ranks:
            self.job.state.roster.join(rank.rank, self.cluster.size, self.now)

    def send(self, rank, arrive, message):
        for _ in range(0 if self.strikes("loss") else 1 + self.strikes("repeat")):
            self.after(self.random() * (0.2 if self.strikes("delay") else 0.005), rank, arrive, message)

    def uploads_of(self, rank):
        return SimpleNamespace(put=partial(self.send, rank, self.upload))

    def upload(self, message):
        self.job.receive(message.rank, message, self.now)
        self.broadcast()
        decision = self.job.state.decision
        if decision and decision.kind == "error" and "stopped balancing" not in decision.reason:
            self.fail(decision)

    def broadcast(self):
        for instruction in self.job.decide(self.now):
            for rank in (rank for rank in self.cluster.ranks if rank.balancer):
                self.send(rank, rank.balancer.inbox.put, instruction)
                if self.strikes("scheduler restart"):
                    return self.start_scheduler()

    def after_pass(self, _):
        if self.strikes("scheduler restart"):
            self.start_scheduler()
        if self.strikes("command"):
            with suppress(SchedulerError):
                self.pick([Job.rebalance, Job.rebalance, Job.rollback, Job.pause, Job.resume])(self.job, self.now)
            self.broadcast()
        if self.strikes("dead daemon thread"):
            self.pick(self.cluster.ranks).balancer._migration.advance, self.cluster.stopped = sys.exit, True
        if self.strikes("engine restart"):
            for rank in self.cluster.ranks:
                rank.gone = True
            self.cluster = Cluster(self, self.cluster.size, self.cluster.instance + 1)
            self.connect()

    def end_faults(self):
        super().end_faults()
        self.job.resume(self.now)


def simulate(seeds, world=World, recovery_every=1, **options):
    """Raises ViolationError at the first broken promise; returns how often each thing happened."""
    counts = Counter()
    logging.disable()
    try:
        with simulated():
            for seed in seeds:
                world(seed, counts, **options).run(recovery=seed % recovery_every == 0)
    finally:
        logging.disable(logging.NOTSET)
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--scheduler", action="store_true", help="with the scheduler and its faults; slower")
    parser.add_argument("--only", choices=RANK_FAULTS, help="one kind of fault")
    parser.add_argument("--recovery-every", type=int, default=100, help="schedules per check that balancing resumes")
    args = parser.parse_args()
    gc.freeze()  # or each collection walks all of torch
    gc.set_threshold(20_000)
    world = ScheduledWorld if args.scheduler else World
    total, began, end = Counter(), time.process_time(), args.first_seed + args.schedules
    for first in range(args.first_seed, end, 50_000):
        seeds = range(first, min(first + 50_000, end))
        total += simulate(seeds, world, args.recovery_every, only=args.only)
        done, seconds = seeds.stop - args.first_seed, time.process_time() - began
        print(f"{done} schedules kept every promise, in {seconds:.0f} CPU-seconds: {dict(total)}", flush=True)
