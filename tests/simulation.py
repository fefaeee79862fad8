"""The scheduler's state machine and the ranks' vote and migration, under a seeded order of events.

Only the network, the threads, the weights and the planner are stand-ins. For more schedules than the suite runs:

    python tests/simulation.py --schedules 100000
"""

import argparse
import logging
import random
from collections import Counter, deque
from contextlib import suppress
from functools import partial

import numpy as np

from eplb.core._errors import SchedulerError, TransferError
from eplb.core._layout import contiguous_layout, keep_slots
from eplb.planner import Plan
from eplb.scheduler._job import Job
from eplb.wire._protocol import Fault, Report
from eplb.worker.agree._migration import Migration
from eplb.worker.agree._vote import Vote

WAKE = object()


class ViolationError(AssertionError):
    pass


class RestlessPlanner:
    """Always wants some other layout, so that plans chase and overtake each other."""

    min_gain, move_cost = 0.001, 0.0

    def __init__(self, rng, ranks, slots, *_, **__):
        self._rng = rng

    def __deepcopy__(self, memo):
        return self

    def plan(self, load, current, total):
        experts = load.shape[-1]
        order = np.array(self._rng.sample(range(experts), experts))
        layout = keep_slots(current, order[contiguous_layout(len(current), experts, *current.shape[1:])])
        # No gain makes it a plan that must be sent, whatever the back-off says.
        return Plan(layout, current, int((layout != current).sum()), 0.5, 0.5, None, 1.0)


class Rank:
    """A rank's two threads, and a pool and slots that hold expert ids in place of weights."""

    expert_bytes = 1

    def __init__(self, world, index):
        self.world, self.index = world, index
        self.capacity, self.hosts = world.capacity, world.hosts
        self.slots, self.pool = world.start[:, index].copy(), None
        self.inbox = deque()
        self.migration = Migration(world.start, world.experts, index, self, partial(self.inbox.append, WAKE))
        self.vote = Vote(self.migration, self.reduce, world.vote_every, print)
        self.ballots = 0
        self.dead = False

    def reduce(self, values):
        if self.world.without_plan_id:
            values = (bool(values[0]), -bool(values[0]), *values[2:])
        self.ballots += 1
        step, box = self.world.ballots.setdefault(self.ballots, (self.vote.steps, []))
        self.world.check(step == self.vote.steps, "ranks voted at different steps")
        box.append(values)
        return lambda: [min(column) for column in zip(*box, strict=True)]

    def forward(self):
        """One step, unless it would wait: for the last verdict, or for other ranks in the engine's own collectives."""
        world, step = self.world, self.vote.steps
        if any(rank.vote.steps < step for rank in world.ranks):
            return
        layout = self.migration.live.layout
        world.check(
            world.served.setdefault(step, layout.tobytes()) == layout.tobytes(), "ranks serve different layouts"
        )
        world.check(self.slots.tobytes() == layout[:, self.index].tobytes(), "slots differ from the layout")
        self.vote.step()
        if self.vote.steps % world.interval == 0:
            self.inbox.append((self.vote.steps // world.interval, self.migration.live))

    def daemon(self):
        if self.dead or not self.inbox:
            return
        item = self.inbox.popleft()
        if isinstance(item, tuple):
            self.world.send(partial(self.world.upload, self.report(*item)))
        elif item is not WAKE:
            self.migration.propose(item.data["base_version"], item.data["layout"])
        with suppress(TransferError):
            self.migration.advance()

    def report(self, window, live):
        load = self.world.load
        pending = self.migration.pending_since(live)
        shared = (self.index, self.world.instance, window, 1, load[0], load, live.layout, live.version)
        return Report(*shared, pending_plan=pending, last_plan=live.last_plan)

    def stage(self, commit):
        self.pool = None
        self._copy(None if self.hosts else commit)

    def exchange(self, commit):
        for move in commit.arriving:
            held = self.world.ranks[move.sender].slots[move.layer]
            self.world.check(move.expert in held, "an expert was asked of a rank that lacks it")

    def receive(self, commit):
        self._copy(commit)

    def _copy(self, commit):
        # The forward threads go on while a copy is under way.
        for _ in range(self.world.rng.randrange(3)):
            self.world.rng.choice(self.world.ranks).forward()
        if self.world.strikes("failed copy"):
            raise TransferError("copy failed")
        self.pool = commit and [move.expert for move in commit.arriving]

    def apply(self, commit):
        self.world.check(self.pool is not None, "a commit used a pool that was not ready")
        self.world.check(all(len(set(row.flat)) == self.world.experts for row in commit.layout), "an expert was lost")
        for move, expert in zip(commit.arriving, self.pool, strict=True):
            self.slots[move.layer, move.slot] = expert
        self.pool = None
        self.world.counts["commits"] += self.index == 0


class World:
    def __init__(self, seed, without_plan_id=False):
        self.seed, self.without_plan_id = seed, without_plan_id
        self.rng = rng = random.Random(seed)
        size, layers, self.experts = rng.randint(2, 4), rng.randint(1, 2), rng.randint(5, 8)
        self.start = contiguous_layout(layers, self.experts, size, -(-self.experts // size) + rng.randint(0, 1))
        self.load = np.ones((1, layers, self.experts))
        self.hosts = rng.choice([None, None, [0] * size])
        self.capacity = rng.choice([2, 8] if self.hosts else [1, 2, 8])
        self.interval, self.vote_every = rng.randint(2, 5), rng.randint(1, 3)
        most = {"loss": 0.2, "repeat": 0.3, "delay": 0.6, "failed copy": 0.15, "command": 0.02}
        most |= {"scheduler restart": 0.03, "engine restart": 0.002, "dead daemon thread": 0.002}
        self.rates = {fault: rng.choice([0, rate / 2, rate]) for fault, rate in most.items()}
        self.counts, self.wire, self.now, self.instance = Counter(), [], 0.0, 0
        self.ranks = []
        self.start_scheduler()
        self.start_engine(size)

    def check(self, holds, otherwise):
        if not holds:
            raise ViolationError(f"seed {self.seed}: {otherwise}")

    def strikes(self, fault):
        struck = self.rng.random() < self.rates.get(fault, 0)
        self.counts[fault] += struck
        return struck

    def start_engine(self, size):
        """What the last engine left on the wire stays there."""
        self.instance += 1
        self.ballots, self.served = {}, {}
        self.ranks = [Rank(self, index) for index in range(size)]
        self.connect()

    def start_scheduler(self):
        self.job = Job(make_planner=partial(RestlessPlanner, self.rng))
        self.connect()

    def connect(self):
        for rank in self.ranks:
            self.job.state.roster.join(rank.index, len(self.ranks), self.now)

    def send(self, arrive):
        if not self.strikes("loss"):
            self.wire += [arrive] * (1 + self.strikes("repeat"))

    def deliver(self):
        if self.wire:
            self.wire.pop(self.rng.randrange(len(self.wire)) if self.strikes("delay") else 0)()

    def upload(self, message):
        self.job.receive(message.rank, message, self.now)
        self.job.decide(self.now)
        decision = self.job.state.decision
        self.check(not decision or decision.kind != "error" or "stopped balancing" in decision.reason, decision)
        self.broadcast()

    def broadcast(self):
        while self.job.outbox:
            plan = self.job.outbox.pop(0)
            for index in range(len(self.ranks)):
                self.send(lambda index=index, plan=plan: self.ranks[index].inbox.append(plan))
                if self.strikes("scheduler restart"):
                    return self.start_scheduler()

    def turn(self):
        rng = self.rng
        self.now += 0.02
        rng.choice(self.ranks).forward()
        for _ in range(rng.randrange(4)):
            rng.choice(self.ranks).daemon()
        for _ in range(rng.randrange(3)):
            self.deliver()
        if self.strikes("scheduler restart"):
            self.start_scheduler()
        if self.strikes("command"):
            with suppress(SchedulerError):
                rng.choice([Job.rebalance, Job.rebalance, Job.rollback, Job.pause, Job.resume])(self.job, self.now)
            self.broadcast()
        if self.strikes("dead daemon thread"):
            rank = rng.choice(self.ranks)
            rank.dead = True
            rank.migration.stop()
            self.send(partial(self.upload, Fault(rank.index, "dead")))
        if self.strikes("engine restart"):
            self.start_engine(len(self.ranks))

    def run(self, turns=120):
        for _ in range(turns):
            self.turn()
        if self.counts["dead daemon thread"]:
            return self.counts
        self.rates = {}
        self.job.resume(self.now)
        plans = self.ranks[0].migration.live.plans_committed
        for _ in range(5000):
            self.turn()
            if all(rank.migration.live.plans_committed > plans for rank in self.ranks):
                return self.counts
        self.check(False, f"balancing did not resume after the faults: {self.job.state.decision}")


def simulate(seeds, without_plan_id=False):
    """Raises ViolationError at the first broken promise; returns how often each thing happened."""
    logging.disable()
    try:
        return sum((World(seed, without_plan_id).run() for seed in seeds), Counter())
    finally:
        logging.disable(logging.NOTSET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=100_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--without-plan-id", action="store_true", help="break the vote, to see the check fail")
    args = parser.parse_args()
    counts = simulate(range(args.first_seed, args.first_seed + args.schedules), args.without_plan_id)
    print(f"{args.schedules} schedules kept every promise:", dict(counts))
