"""Ranks on a simulated clock. The vote, the verdicts and the migration are the real ones.

The threads, the links, the store, the device and the weights are stand-ins. Every forward pass is checked.
"""

import random
from collections import Counter
from contextlib import suppress
from heapq import heappop, heappush

import numpy as np

from eplb.core import LayoutError, TransferError, contiguous_layout
from eplb.worker.agree._migration import Migration
from eplb.worker.agree._orders import parent_of
from eplb.worker.agree._verdicts import Verdicts
from eplb.worker.agree._vote import Vote

TIMEOUT, EXPERTS = 2.0, 6
# The highest chance of each fault, wherever it can strike. A schedule has each at that chance, a third, or not at all.
RANK_FAULTS = {
    "freeze": 0.03,  # at any event of any thread, often past every timeout
    "slow link": 0.06,  # so that a verdict reaches only some ranks in time
    "broken link": 0.04,
    "missed step": 0.15,
    "doubled step": 0.15,
    "pause apart": 0.3,
    "close apart": 0.02,
    "store failure": 0.1,
    "failed copy": 0.1,
}
BLOCKED = object()  # a forward thread yields this, or seconds to sleep, or (seconds,) to wait for a message


class ViolationError(AssertionError):
    pass


class QuickMigration(Migration):
    """Remembers how plans were cut, which is most of the time that a schedule would take."""

    cuts = {}  # noqa: RUF012

    def _next_commit(self, target):
        key = self.live.layout.tobytes(), self.live.version, target.id, self._rank, self._mover.kind
        if key not in self.cuts:
            if len(self.cuts) > 100_000:
                self.cuts.clear()
            commit = self.cuts[key] = super()._next_commit(target)
            assert all(len(set(layer.flat) - {-1}) == EXPERTS for layer in commit.layout), "an expert was lost"
        return self.cuts[key]


class Rank:
    """A forward thread and a daemon thread. The pool and the slots hold expert ids in place of weights."""

    expert_bytes = 1

    def __init__(self, engine, index):
        self.engine, self.world, self.index = engine, engine.world, index
        self.capacity, self.hosts = self.kind = engine.capacity, engine.hosts
        self.slots, self.pool = engine.start[:, index].tolist(), None
        self.migration = QuickMigration(engine.start, EXPERTS, index, self, self.wake)
        self.plans, self.passes, self.steps, self.ticket, self.frozen_until = [], 0, 0, 0, 0.0
        self.copying = self.paused = self.closed = self.woken = False
        self.waits, self.served_live, self.thread = None, None, self.serve()

    def serve(self):
        world, engine, chance = self.world, self.engine, self.world.random
        while True:
            self.start_pass()
            while engine.started_by_all < self.passes - engine.run_ahead:
                yield BLOCKED
            yield chance() * 0.02
            pauses = engine.pauses_after(self.passes)
            if pauses and chance() < 0.5:
                pauses = yield from self.pause()
            if not (self.closed or world.strikes("missed step")):
                yield from self.step()
                if world.strikes("doubled step"):
                    yield from self.step()
            if pauses or self.paused:
                yield from self.pause()
            if world.strikes("close apart"):
                self.close()

    def start_pass(self):
        engine, live = self.engine, self.migration.live
        self.passes += 1
        if live is not self.served_live:
            self.served_live, self.served, self.own = live, live.layout.tobytes(), live.layout[:, self.index].tolist()
        if engine.served.setdefault(self.passes, self.served) != self.served:
            self.world.fail("ranks serve different layouts")
        if self.slots != self.own:
            self.world.fail("slots differ from the layout")
        if (least := min([rank.passes for rank in engine.ranks])) > engine.started_by_all:
            engine.started_by_all = least
            self.world.after_pass()
            for rank in engine.ranks:
                if rank.waits is BLOCKED:
                    rank.rouse(0.0)

    def rouse(self, delay):
        world, self.ticket, self.waits = self.world, self.ticket + 1, None
        world.order += 1  # as World.after, without the cost of a call
        heappush(world.events, (world.now + delay, world.order, self, self.go_on, self.ticket))

    def go_on(self, ticket):
        if ticket != self.ticket:
            return
        self.waits = None
        try:
            need = next(self.thread)
        except LayoutError:
            self.engine.raised = True
            self.world.counts["raised"] += 1
            return
        if need is not BLOCKED:
            self.rouse(need[0] if type(need) is tuple else need)
        self.waits = need

    def hear_news(self):
        if type(self.waits) is tuple:
            self.rouse(self.world.random() * self.engine.latency)

    def count_step(self):
        self.steps += 1
        self.world.after_step(self)

    def wake(self):
        if not self.woken:
            self.woken = True
            self.world.after(self.world.random() * 0.01, self, self.daemon, None)

    def daemon(self, plan):
        if plan:
            self.plans.append(plan)
        else:
            self.woken = False
        if self.copying or self.paused or self.closed:
            return
        while self.plans:
            self.migration.propose(*self.plans.pop(0))
        self.copying = True
        with suppress(TransferError):
            self.migration.advance()
        self.copying = False
        self.staged()
        if self.plans:
            self.wake()

    def stage(self, commit):
        self.pool = None
        self._copy(None if self.hosts else commit)

    def exchange(self, commit):
        for move in commit.arriving:
            if move.expert not in self.engine.ranks[move.sender].slots[move.layer]:
                self.world.fail("an expert was asked of a rank that lacks it")

    def receive(self, commit):
        self._copy(commit)

    def _copy(self, commit):
        if not self.paused:  # the other threads go on while a copy is under way
            for _ in range(int(self.world.random() * 3)):
                self.world.turn()
        if self.world.strikes("failed copy"):
            raise TransferError("copy failed")
        self.pool = commit and [move.expert for move in commit.arriving]

    def apply(self, commit):
        if self.pool is None:
            self.world.fail("a commit used a pool that was not ready")
        for move, expert in zip(commit.arriving, self.pool, strict=True):
            self.slots[move.layer][move.slot] = expert
        self.pool = None
        self.world.counts["commits"] += self.index == 0

    def unstage(self):
        while self.copying:
            yield 0.001
        self.paused = True
        with suppress(TransferError):
            self.migration.unstage()

    def connect(self):
        """Once all ranks exist."""


class Link:
    """Between a rank and its parent. Each end learns of a break in its own time, perhaps late."""

    def __init__(self, child, parent):
        self.child, self.parent, self.world = child, parent, child.world
        self.generation, self.up, self.due = 0, True, {child: 0.0, parent: 0.0}
        self.believed = {child: 0, parent: 0}  # the generation that each end writes into

    def send(self, sender, message):
        world = self.world
        if self.up and world.strikes("broken link"):
            self.cut()
        if self.up and self.believed[sender] == self.generation:
            slow = world.strikes("slow link")
            self._queue(self.parent if sender is self.child else self.child, sender, message, slow)

    def _queue(self, receiver, sender, news, slow=False):
        world = self.world
        delay = world.random() * (3 * TIMEOUT if slow else receiver.engine.latency)
        due = self.due[receiver] = max(self.due[receiver], world.now + delay) + 1e-9
        world.after(due - world.now, receiver, receiver.deliver, (self, sender.index, news))

    def cut(self):
        self.up, self.generation = False, self.generation + 1
        for end, other in ((self.child, self.parent), (self.parent, self.child)):
            self._queue(end, other, None, slow=self.world.random() < 0.3)
        if not (self.child.closed or self.parent.closed):
            self.world.after(max(self.due.values()) - self.world.now + self.world.random(), self.child, self.mend, None)

    def mend(self, _):
        if not (self.child.closed or self.parent.closed):
            self.up = True
            self._queue(self.child, self.parent, self.generation)
            self._queue(self.parent, self.child, self.generation)


class VotingRank(Rank):
    """Drives the vote as `Voter`, `Term` and `Balancer` do."""

    vote_class = Vote

    def __init__(self, engine, index):
        super().__init__(engine, index)
        self.links, self.decide = {}, Verdicts(engine).decide
        self.vote = self.vote_class(
            index, engine.size, self.migration, self, census_every=4, timeout=TIMEOUT, fan_out=engine.fan_out
        )

    def connect(self):
        if self.index:
            parent = self.engine.ranks[parent_of(self.index, self.engine.fan_out)]
            self.links[parent.index] = parent.links[self.index] = Link(self, parent)

    def now(self):
        return self.world.now

    def send(self, peer, message):
        self.links[peer].send(self, message)

    def deliver(self, event):
        link, peer, news = event
        if self.closed:
            return
        if news is None:
            self.vote.link_lost(peer)
        elif type(news) is int:
            link.believed[self] = news
            self.vote.link_made(peer)
        else:
            self.vote.hear(peer, news)
        self.hear_news()

    def wait_for_device(self):
        raise NotImplementedError  # step() waits in its place

    def catch_up(self, steps):
        while self.steps < steps:
            self.count_step()

    def missed(self, absent, failures):
        self.world.counts["missed meetings"] += self.index == 0

    def staged(self):
        self.vote.refresh()
        self.hear_news()

    def step(self):
        engine, chance = self.engine, self.world.random
        if not self.paused:
            self.count_step()
            if self.vote.order.steps - self.steps > 4:
                self.catch_up(self.vote.order.steps)
        if not self.vote.count(self.steps, self.passes if engine.counts_passes else None):
            return
        needs, reply = self.vote.attend(), None
        try:
            while True:
                try:
                    need = needs.send(reply)
                except StopIteration:
                    return
                if type(need) is float:
                    yield (need + 1e-9,)
                elif need == self.wait_for_device:
                    while engine.started_by_all < self.passes:
                        yield BLOCKED
                    yield chance() * engine.latency
                else:  # the lock is let go, so anything may happen before the call or after it
                    early = chance() < 0.5
                    reply = need() if early else None
                    yield chance() * engine.latency
                    reply = reply if early else need()
        finally:
            needs.close()

    def pause(self):
        """Begins a pause, which may last for some passes, or goes on with one."""
        self.vote.available = False
        self.vote.refresh()
        yield from self.unstage()
        if self.world.random() < 0.7:
            self.paused, self.vote.available = False, not self.closed
            self.vote.refresh()
            self.wake()

    def close(self):
        self.migration.stop()
        self.vote.available = False
        self.vote.refresh()
        self.closed = self.engine.stopped = True
        for link in self.links.values():
            if link.up:
                link.cut()


class Engine:
    """The ranks of one start, and their store."""

    def __init__(self, world, rank_class, size):
        pick = world.pick
        self.world, self.size, self.start = world, size, world.start
        self.hosts = pick((None, None, None, (0,) * size))
        self.capacity, self.fan_out = pick((2, 8) if self.hosts else (1, 2, 8)), pick((1, 2, 4))
        self.counts_passes, self.latency = pick((False, True)), pick((0.0005, 0.005, 0.03))
        self.run_ahead = pick((0, 0, 1, 2))  # passes that a host may queue before the others have started them
        self.served, self.pauses, self.started_by_all, self.verdict = {}, {}, 0, b""
        self.raised = self.stopped = False
        self.ranks = [rank_class(self, index) for index in range(size)]
        for rank in self.ranks:
            rank.connect()
        for rank in self.ranks:
            rank.staged()
            rank.rouse(0.0)

    def pauses_after(self, number):
        if number not in self.pauses:
            self.pauses[number] = self.world.strikes("pause apart")
        return self.pauses[number]

    def check(self, keys):
        if self.world.strikes("store failure"):
            raise RuntimeError("no store")

    def compare_set(self, key, expected, desired):
        fails = self.world.strikes("store failure")
        if self.verdict == expected and not (fails and self.world.random() < 0.5):
            self.verdict = desired
        if fails:
            raise RuntimeError("no answer from the store")
        return self.verdict


def _layouts(size, count=4):
    start, rng = contiguous_layout(1, EXPERTS, size, -(-EXPERTS // size) + 1), np.random.default_rng(size)
    return start, [rng.permutation(EXPERTS)[start] for _ in range(count)]


LAYOUTS = {size: _layouts(size) for size in (2, 3, 4)}


class World:
    """One schedule. In place of a scheduler, some other layout is sent after every third pass."""

    faults, passes_with_faults = RANK_FAULTS, 6

    def __init__(self, seed, counts=None, rank_class=VotingRank, only=None):
        self.seed, self.random, self.rank_class = seed, random.Random(seed).random, rank_class
        self.counts = Counter() if counts is None else counts
        self.rates = {fault: rate * self.pick((0, 0, 1 / 3, 1)) for fault, rate in self.faults.items()}
        if only:
            self.rates = {only: self.faults[only]}
        self.events, self.order, self.now = [], 0, 0.0
        size = self.pick((2, 2, 2, 3, 3, 4))
        self.start, self.layouts = LAYOUTS[size]
        self.engine = Engine(self, rank_class, size)

    def pick(self, choices):
        return choices[int(self.random() * len(choices))]

    def strikes(self, fault):
        if (rate := self.rates.get(fault)) and self.random() < rate:
            self.counts[fault] += 1
            return True
        return False

    def fail(self, promise):
        raise ViolationError(f"seed {self.seed}: {promise}")

    def after(self, delay, rank, action, argument):
        self.order += 1
        heappush(self.events, (self.now + delay, self.order, rank, action, argument))

    def turn(self):
        if not self.events:
            return False
        time, order, rank, action, argument = heappop(self.events)
        if time > self.now:
            self.now = time
        if rank.frozen_until <= time and self.rates.get("freeze") and self.strikes("freeze"):
            rank.frozen_until = time + self.random() * 3 * TIMEOUT
        if rank.frozen_until > time:
            heappush(self.events, (rank.frozen_until, order, rank, action, argument))
        elif rank.engine is self.engine:
            action(argument)
        return True

    def after_step(self, rank):
        pass

    def after_pass(self):
        ranks = self.engine.ranks
        if self.engine.started_by_all % 3 == 1 and not all(rank.migration.pending_plan for rank in ranks):
            plan = ranks[0].migration.live.version, self.pick(self.layouts)
            for rank in ranks:
                self.after(self.random() * 0.01, rank, rank.daemon, plan)

    def serve(self, until):
        while not until() and not (self.engine.raised and self.now > 100):
            if not self.turn():
                return self.engine.raised or self.fail("the ranks wait for each other for ever")

    def end_faults(self):
        self.rates = {}

    def run(self, recovery):
        self.serve(lambda: self.engine.started_by_all > self.passes_with_faults)
        engine = self.engine
        if recovery and not (engine.raised or engine.stopped):
            self.end_faults()
            live, limit = engine.ranks[0].migration, engine.started_by_all + 20_000
            plans = live.live.plans_committed
            self.serve(lambda: live.live.plans_committed > plans or engine.started_by_all > limit)
            if engine.started_by_all > limit:
                self.fail("balancing did not resume after the faults")
            self.counts["recoveries"] += 1
