"""Every pass is right, or eplb raises before it runs."""

import signal
import socket
import time
from collections import deque
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch.distributed as dist
from slot_engine import SlotEngine
from thread_ranks import on_ranks, random_layout, wait_until
from vote_faults import ENGINES, MISUSES, OwnCommunication, migrating, misuse

from eplb.core import EplbError, LayoutError
from eplb.serving import RankProcesses
from eplb.worker import TaskPayload, TaskType
from eplb.worker._daemon import RECONNECTED
from eplb.worker.agree import Migration, _vote
from eplb.worker.agree._orders import ASK, HALT, IDLE, MEET, Ballot, Order, children_of, merge, next_order, parent_of
from eplb.worker.agree._verdicts import Verdicts


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(_vote, "LEAST_PATIENCE", 0.05)


@pytest.mark.parametrize("kind", ["own", "a2a"])
@pytest.mark.parametrize("fault", MISUSES)
def test_a_broken_rule_of_use_costs_no_answer_and_balancing_goes_on(fault, kind):
    on_ranks(2, lambda group: misuse(group, kind, [fault]))


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("ranks", [2, 3])
def test_processes_survive_each_misuse_and_a_freeze_at_every_point_of_a_vote(ranks):
    def thaw_later(pid):
        process = psutil.Process(pid)
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        time.sleep(0.3)  # past both of a rank's waits
        process.send_signal(signal.SIGCONT)

    with RankProcesses(ranks, "cpu") as processes:
        freezes = processes.run("vote_faults:on_a_process", {}, thaw_later)
    assert min(freezes[0], freezes[-1]) >= 8


def test_a_rank_that_never_steps_stalls_the_others_once_and_is_named(caplog):
    def body(group):
        engine = OwnCommunication(group)
        with engine.attach() as balancer:
            send(balancer, random_layout((2, 2, 4), 6, 1))
            wait_until(lambda: balancer._term.voter._vote.order.call == MEET)
            for _ in range(30):
                engine()
                if not engine.rank:
                    balancer.step()
            assert balancer.status()["version"] == 0
            wait_until(lambda: "did not come" in caplog.text)
            return balancer._term.voter._vote._failures

    assert on_ranks(2, body) == [1, 1]
    assert "rank 1 did not come in time" in caplog.text


def send(balancer, layout, **data):
    data |= {"layout": layout, "base_version": balancer.status()["version"]}
    balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data=data))


def test_a_rank_that_cannot_learn_the_verdict_raises_until_all_reload():
    def no_store(number, yes):
        raise LayoutError("no store")

    def body(group):
        engine = SlotEngine(group)
        with engine.attach() as balancer:
            decide, balancer._term.voter.decide = balancer._term.voter.decide, no_store
            send(balancer, random_layout((2, 2, 4), 6, 1))
            with pytest.raises(LayoutError, match="no store"):
                while True:
                    balancer.step()
            with balancer.paused(weights_change=False):
                pass
            with pytest.raises(LayoutError, match="must not serve"):
                balancer.step()
            assert balancer.status()["state"] == "stopped"
            balancer._term.voter.decide = decide
            balancer.pause()
            balancer.resume(engine.start_layout)
            engine.move_to(random_layout((2, 2, 4), 6, 2))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_vote, "LEAST_PATIENCE", 0.5)
        on_ranks(2, body)


def test_ranks_that_resume_with_different_layouts_do_not_serve():
    def body(group):
        engine = SlotEngine(group)
        with engine.attach() as balancer:
            balancer.pause()
            with pytest.raises(EplbError, match="different layouts"):
                balancer.resume(engine.start_layout[:, ::-1] if engine.rank else None)
            with pytest.raises(LayoutError):
                balancer.step()

    on_ranks(2, body)


def test_a_reload_on_one_rank_alone_raises_and_holds_moves_until_a_joint_one():
    def body(group):
        engine = OwnCommunication(group)
        with engine.attach() as balancer:
            membership = balancer._slots.membership
            if engine.rank:
                membership.timeout = 0.05
                with pytest.raises(EplbError, match="waited in vain"), balancer.paused():
                    pass
                membership.timeout = 60
                assert "nothing moves" in balancer.status()["last_error"]
            with migrating(engine, 1, opened=False):
                wait_until(lambda: balancer._term.migration.staged)
                for _ in range(10):
                    engine()
                    balancer.step()
                assert balancer.status()["version"] == 0
                with balancer.paused():
                    pass

    on_ranks(2, body)


def test_a_broken_link_is_made_again_and_a_stranger_gets_none():
    def body(group):
        engine = OwnCommunication(group)
        with engine.attach() as balancer:
            tree = balancer._term.voter._tree
            with migrating(engine, 1):
                if engine.rank:
                    with socket.create_connection(tuple(tree._door[:2]), 60) as stranger:
                        stranger.sendall(bytes(64) + (1).to_bytes(8, "little"))
                        assert stranger.recv(1) == b""
                    tree._links[0].shutdown(socket.SHUT_RDWR)

    on_ranks(2, body)


def test_ranks_connect_again_after_an_exchange_timed_out():
    def body(group):
        engine = ENGINES["a2a"](group)
        with engine.attach(source="peer") as balancer:
            balancer._staging._group = SimpleNamespace()  # as useless as after a timeout
            balancer._staging.exchange = lambda commit: setattr(
                balancer._staging, "_failure", RuntimeError("timed out")
            )
            engine.send(engine.plan(1))
            while not all(balancer._slots.membership.gather("timed out" in balancer.status()["last_error"])):
                engine.serve(1)
            del balancer._staging.exchange
            engine.send(engine.plan(2))
            engine.serve_until(1)

    on_ranks(2, body)


def test_a_limit_on_bytes_ends_with_its_scheduler():
    def body(group):
        engine = ENGINES["a2a"](group)
        with engine.attach() as balancer:
            engine.send(engine.plan(1), max_bytes_per_step=0.001)
            while not balancer.status()["version"]:
                engine.serve(1)
            engine.serve(5)
            assert (balancer.status()["version"], balancer.status()["plan_pending"]) == (1, True)
            balancer.inbox.put(RECONNECTED)
            wait_until(lambda: not balancer.status()["plan_pending"])
            engine.send(engine.plan(2))
            engine.serve_until(1)

    on_ranks(2, body)


def test_a_rank_that_misses_many_steps_catches_up_without_a_commit():
    def body(group):
        engine = OwnCommunication(group)
        with engine.attach(interval=8) as balancer:
            for number in range(5000):
                engine()
                if number >= 40 or not engine.rank:
                    balancer.step()
                steps = balancer._slots.membership.gather(balancer.status()["steps"])
                if number >= 40 and steps[0] - steps[1] <= 8:
                    return True

    assert all(on_ranks(2, body))


def test_a_verdict_is_written_once():
    store = dist.HashStore()
    first, second = Verdicts(store), Verdicts(store)
    assert [first.decide(1, True), second.decide(1, False)] == [True, True]
    assert [second.decide(2, False), first.decide(2, True)] == [False, False]
    assert [first.decide(5, True), first.decide(6, False), second.decide(5, False)] == [True, False, True]


def test_a_store_that_is_gone_means_no_to_the_writer_and_an_error_to_a_rank_in_doubt():
    def gone(*_):
        raise RuntimeError("connection reset")

    verdicts = Verdicts(SimpleNamespace(check=gone, compare_set=gone))
    assert verdicts.decide(1, True) is False
    with pytest.raises(LayoutError, match="connection reset"):
        verdicts.decide(1, False)


def test_ballots_merge_to_what_all_ranks_share():
    one, other = Ballot(3, ASK, 7, 3, 10, -1, 4), Ballot(3, ASK, 7, 2, 12, -1, 5, absent=2)
    assert merge(one, other) == merge(other, one) == other
    assert merge(one, other._replace(commit=8))[2:] == (0, 2, 12, -1, 5, 2, False)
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
        mover = SimpleNamespace(capacity=1, expert_bytes=1, hosts=None, stage=id, apply=id)
        self.migrations = [Migration(start, ranks, rank, mover, lambda: None) for rank in range(ranks)]
        self.votes = [
            _vote.Vote(rank, ranks, migration, self.surroundings(rank), census_every=32, timeout=120)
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

    def __init__(self, passes):
        self.time, self.misses, self.steps, self.counts_passes = 0.0, [], 0, passes
        around = SimpleNamespace(now=lambda: self.time, send=lambda *_: None, decide=lambda number, yes: yes)
        around.wait_for_device, around.missed = float, lambda *miss: self.misses.append(miss)
        self.migration = Wire(2).migrations[0]
        self.vote = _vote.Vote(0, 2, self.migration, around, census_every=1000, timeout=120)
        self.commit = self.migration.offer(0)
        self.vote.refresh()

    def answer(self, *fields, **named):
        self.vote.hear(1, Ballot(*self.vote.order[:2], *fields, **named))

    def step(self):
        self.steps += 1
        return self.vote.count(self.steps, self.steps if self.counts_passes else None)

    def miss_a_meeting(self):
        """Returns the steps that it rested first, and the seconds that it waited."""
        rested = 0
        self.answer(*self.commit)
        while self.vote.order.call == IDLE:
            assert not self.step()
            rested += 1
        self.answer(*self.commit)
        assert self.step()
        needs = self.vote.attend()
        while callable(waited := next(needs)):
            pass
        self.time += waited
        assert next(needs) == min(2 * waited, 8) and self.vote.order.call == HALT
        self.answer(absent=1)
        assert list(needs) == []
        return rested, waited


@pytest.mark.parametrize("passes", [False, True])
def test_failed_meetings_wait_longer_and_come_more_rarely_exactly_as_documented(passes, monkeypatch):
    monkeypatch.setattr(_vote, "LEAST_PATIENCE", 1.0)
    root = Root(passes)
    assert [root.miss_a_meeting() for _ in range(5)] == [(0, 1), (1, 2), (4, 4), (16, 8), (64, 8)]
    assert root.misses == [(1, failures) for failures in range(1, 6)]
    assert root.migration.live.version == 0 and not root.vote.in_doubt


def test_real_sockets_relay_a_vote_through_two_levels():
    def body(group):
        engine = SlotEngine(group, layout=[[[rank, (rank + 1) % 6] for rank in range(6)]])
        with engine.attach():
            engine.move_to(np.roll(engine.start_layout, 1, axis=1))
            group.barrier().wait()

    on_ranks(6, body)
