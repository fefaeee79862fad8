"""The vote's state machine, message by message, with no thread and no socket."""

import itertools
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch.distributed as dist

from eplb.core import LayoutError
from eplb.worker import Migration, _vote
from eplb.worker._migration import Readiness
from eplb.worker._vote import ASK, HALT, IDLE, MEET, Ballot, Order, children_of, merge, next_order, parent_of
from eplb.worker._vote_io import Verdicts


def test_a_verdict_is_written_once():
    store = dist.HashStore()
    first, second = Verdicts(store, 60), Verdicts(store, 60)
    assert [first.decide(1, True), second.decide(1, False)] == [True, True]
    assert [second.decide(2, False), first.decide(2, True)] == [False, False]
    assert [first.decide(5, True), first.decide(6, False), second.decide(5, False)] == [True, False, True]


def test_a_store_that_is_gone_means_no_to_the_writer_and_an_error_to_a_rank_in_doubt():
    def gone(*_):
        raise RuntimeError("connection reset")

    verdicts = Verdicts(SimpleNamespace(check=gone, compare_set=gone), 60)
    assert verdicts.decide(1, True) is False
    with pytest.raises(LayoutError, match="connection reset"):
        verdicts.decide(1, False)


def test_ballots_merge_to_what_all_ranks_share():
    one, other = Ballot(3, ASK, 7, 3, 10, -1, 4), Ballot(3, ASK, 7, 2, 12, -1, 5, absent=2)
    assert merge(one, other) == merge(other, one) == other
    assert merge(one, other._replace(commit=8))[2:] == (0, 2, 12, -1, 5, 2, False, 0)
    apart = merge(one._replace(call=MEET, passes=9), one._replace(call=MEET, passes=10))
    assert (apart.commit, apart.apart) == (0, True)
    assert next_order(Order(3, MEET, 7, 3, 11, won=2, steps=6), apart) == Order(3, HALT, won=2, steps=6)
    assert next_order(Order(3, ASK, 7, 2, won=2, steps=6), other) == Order(3, MEET, 7, 2, 13, won=2, steps=6)
    assert next_order(Order(3, ASK, 7, won=2, steps=6), Ballot(3, ASK)) == Order(4, IDLE, won=2, steps=6)


class Wire:
    """Votes whose messages go through one queue, each with the length of the chain that led to it."""

    def __init__(self, ranks):
        self.queue, self.sent, self.depth, self.deepest = deque(), 0, 0, 0
        start = np.arange(ranks).reshape(1, ranks, 1)
        mover = SimpleNamespace(capacity=1, expert_bytes=1, hosts=[0] * ranks, apply=id, mark=bool)
        mover.stage, mover.is_current = lambda _: Readiness.STAGED, lambda *_: True
        self.migrations = [
            Migration(start, ranks, rank, mover, lambda rank=rank: self.migrations[rank].advance())
            for rank in range(ranks)
        ]
        self.votes = [
            _vote.Vote(rank, ranks, migration, self.surroundings(rank), sync_every=32, timeout=120)
            for rank, migration in enumerate(self.migrations)
        ]
        for migration, vote in zip(self.migrations, self.votes, strict=True):
            migration.propose(0, np.roll(start, 1, axis=1))
            migration.advance()
            vote.refresh()

    def surroundings(self, rank):
        def send(peer, message):
            self.queue.append((rank, peer, message, self.depth + 1))

        return SimpleNamespace(now=float, send=send, decide=lambda number, yes: yes)

    def deliver(self):
        while self.queue:
            sender, receiver, message, self.depth = self.queue.popleft()
            self.sent, self.deepest = self.sent + 1, max(self.deepest, self.depth)
            self.votes[receiver].hear(sender, message)


def run_until_it_waits(needs):
    reply = None
    try:
        while callable(need := needs.send(reply)):
            reply = need()
    except StopIteration:
        pass


@pytest.mark.parametrize(("ranks", "levels"), [(2, 1), (5, 1), (6, 2), (16, 2), (32, 3), (320, 4)])
def test_a_commit_takes_one_step_and_waits_for_a_logarithmic_chain_of_messages(ranks, levels):
    wire = Wire(ranks)
    wire.deliver()
    assert wire.sent == 4 * (ranks - 1)  # in the background: the offers, ASK, its answers and MEET
    wire.sent = wire.depth = wire.deepest = 0
    assert all([vote.count(1, 1) for vote in wire.votes])  # noqa: C419  every rank must count
    meetings = [vote.attend() for vote in wire.votes]
    for _ in range(2):  # the ballots go up, and the verdict comes down
        for needs in meetings:
            run_until_it_waits(needs)
        wire.deliver()
    assert (wire.sent, wire.deepest) == (2 * (ranks - 1), 2 * levels)
    for needs in meetings:
        run_until_it_waits(needs)
    assert {migration.live.version for migration in wire.migrations} == {1}
    assert all(parent_of(child) == rank for rank in range(ranks) for child in children_of(rank, ranks))


class Root:
    """Rank 0 of two, with a commit staged. The test speaks for the other rank, and sets the clock."""

    def __init__(self, passes, sync_every=1000, timeout=120):
        self.time, self.misses, self.steps, self.counts_passes = 0.0, [], 0, passes
        around = SimpleNamespace(now=lambda: self.time, send=lambda *_: None, decide=lambda number, yes: yes)
        around.wait_for_device, around.missed = float, lambda *miss: self.misses.append(miss)
        self.migration = Wire(2).migrations[0]
        self.vote = _vote.Vote(0, 2, self.migration, around, sync_every=sync_every, timeout=timeout)
        self.commit = self.migration.offer(0)
        self.longest_wait = min(8, timeout / 2)
        self.vote.refresh()

    def answer(self, *fields, **named):
        self.vote.hear(1, Ballot(*self.vote.order[:2], *fields, **named))

    def step(self):
        self.steps += 1
        return self.vote.count(self.steps, self.steps if self.counts_passes else None)

    def call_a_meeting(self):
        """Returns the steps that it rested first."""
        rested = 0
        self.answer(*self.commit)
        while self.vote.order.call == IDLE:
            assert not self.step()
            rested += 1
        self.answer(*self.commit)
        assert self.step()
        return rested

    def miss_a_meeting(self):
        """Returns the steps that it rested first, and the seconds that it waited."""
        rested, needs = self.call_a_meeting(), self.vote.attend()
        while callable(waited := next(needs)):
            pass
        self.time += waited
        assert next(needs) == min(2 * waited, self.longest_wait) and self.vote.order.call == HALT
        self.answer(absent=1)
        assert list(needs) == []
        return rested, waited


@pytest.mark.parametrize("passes", [False, True])
def test_failed_meetings_wait_longer_and_come_more_rarely_exactly_as_documented(passes):
    root = Root(passes)
    assert [root.miss_a_meeting() for _ in range(5)] == [(0, 1), (1, 2), (4, 4), (16, 8), (64, 8)]
    assert root.misses == [(1, failures) for failures in range(1, 6)]
    assert root.migration.live.version == 0 and not root.vote.in_doubt


def test_no_wait_is_longer_than_half_of_the_timeout():
    for timeout, waits in ((1.5, [0.75, 0.75]), (6, [1, 2, 3, 3])):
        root = Root(True, timeout=timeout)
        assert [root.miss_a_meeting()[1] for _ in waits] == waits


@pytest.mark.parametrize(("waited", "patience"), [(0, 3.2), (3, 6)])
def test_after_a_commit_the_wait_shrinks_slowly_and_allows_for_twice_the_last(waited, patience):
    root = Root(True)
    root.miss_a_meeting(), root.miss_a_meeting()
    root.call_a_meeting()
    needs = root.vote.attend()
    assert next(needs) == 4
    root.time += waited
    root.answer(*root.commit, passes=root.steps)
    run_until_it_waits(needs)
    assert root.migration.live.version == 1 and root.vote._wait_seconds == pytest.approx(patience)


def test_without_a_plan_the_ranks_compare_their_steps_at_every_sync():
    root = Root(True, sync_every=3)
    root.migration.health.stop("closed", failed=False)
    root.migration.advance()
    rounds = []
    for _ in range(9):
        root.answer(steps=50)
        root.step()
        rounds.append(root.vote.order.round)
    assert (rounds, root.vote.order.steps) == ([1, 1, 2, 2, 2, 3, 3, 3, 4], 50)


class Leaf:
    """Rank 1 of two, with a commit staged. The test speaks for rank 0 and for the store."""

    def __init__(self, stored=False):
        self.sent, self.asked = [], []
        around = SimpleNamespace(now=float, send=lambda _, ballot: self.sent.append(ballot), missed=lambda *_: None)
        around.decide = lambda *question: self.asked.append(question) or stored
        self.migration = Wire(2).migrations[1]
        self.vote = _vote.Vote(1, 2, self.migration, around, sync_every=1000, timeout=120)
        self.commit = self.migration.offer(0)

    def come_to_a_meeting(self):
        self.vote.hear(0, Order(1, MEET, *self.commit, position=1))
        assert self.vote.count(1, 1)
        run_until_it_waits(needs := self.vote.attend())
        assert self.sent[-1] == Ballot(1, MEET, *self.commit, passes=1, steps=1)
        return needs


@pytest.mark.parametrize("stored", [False, True])
def test_a_rank_that_loses_its_link_at_a_meeting_follows_the_store_at_once(stored):
    leaf = Leaf(stored)
    needs = leaf.come_to_a_meeting()
    leaf.vote.link_lost(0)
    run_until_it_waits(needs)
    assert (leaf.asked, leaf.migration.live.version, leaf.vote.in_doubt) == ([(1, False)], stored, False)


def test_a_rank_that_came_is_not_named_absent_and_one_that_did_not_is():
    came, stayed_away = Leaf(), Leaf()
    needs = came.come_to_a_meeting()
    for leaf in (came, stayed_away):
        leaf.vote.hear(0, Order(1, HALT))
    assert (came.sent[-1].absent, stayed_away.sent[-1].absent) == (-1, 1)
    needs.close()


def test_passes_without_a_step_count_towards_the_place_of_the_meeting():
    leaf = Leaf()
    leaf.vote.count(1, 3)
    leaf.vote.count(2, 5)
    leaf.vote.count(3, 5)
    leaf.vote.hear(0, Order(1, ASK, *leaf.commit))
    assert leaf.sent[-1].position == 6


def test_a_rank_that_waits_for_the_place_of_a_meeting_goes_on_when_the_round_ends():
    leaf = Leaf()
    leaf.vote.hear(0, Order(1, ASK, *leaf.commit))
    assert leaf.vote.count(1, 1)
    run_until_it_waits(needs := leaf.vote.attend())
    leaf.vote.hear(0, Order(2, ASK, *leaf.commit))
    assert list(itertools.islice(needs, 1)) == []
