"""Every pass is right, or eplb raises before it runs."""

import signal
import socket
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
from slot_engine import SlotEngine
from thread_ranks import on_ranks, random_layout, wait_until
from vote_faults import ENGINES, MISUSES, OwnCommunication, migrating, misuse

from eplb.core import EplbError, LayoutError
from eplb.serving import RankProcesses
from eplb.worker import TaskPayload, TaskType, _vote
from eplb.worker._daemon import Signal
from eplb.worker._vote import MEET


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(_vote, "LEAST_WAIT_SECONDS", 0.05)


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
            wait_until(lambda: balancer._voter._vote.order.call == MEET)
            for _ in range(30):
                engine()
                if not engine.rank:
                    balancer.step()
            assert balancer.status()["version"] == 0
            wait_until(lambda: "did not come" in caplog.text)
            return balancer._voter._vote._failures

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
            decide, balancer._voter.decide = balancer._voter.decide, no_store
            send(balancer, random_layout((2, 2, 4), 6, 1))
            with pytest.raises(LayoutError, match="no store"):
                while True:
                    balancer.step()
            with balancer.paused(weights_change=False):
                pass
            with pytest.raises(LayoutError, match="must not serve"):
                balancer.step()
            assert balancer.status()["state"] == "stopped"
            balancer._voter.decide = decide
            balancer.pause()
            balancer.resume(engine.start_layout)
            engine.move_to(random_layout((2, 2, 4), 6, 2))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_vote, "LEAST_WAIT_SECONDS", 0.5)
        on_ranks(2, body)


def test_an_error_in_step_away_from_a_meeting_leaves_the_rank_serving():
    def body(group):
        engine = SlotEngine(group)
        with engine.attach() as balancer:
            with mock.patch.object(balancer._voter, "step", side_effect=MemoryError), pytest.raises(MemoryError):
                balancer.step()
            balancer.step()
            assert balancer.status()["state"] == "running"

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
                wait_until(lambda: balancer._migration.staged)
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
            tree = balancer._voter._tree
            with migrating(engine, 1):
                if engine.rank:
                    with socket.create_connection(tuple(tree._parent_address[:2]), 60) as stranger:
                        stranger.sendall(bytes(72) + (1).to_bytes(8, "little"))
                        assert stranger.recv(1) == b""
                    tree._links[0].shutdown(socket.SHUT_RDWR)

    on_ranks(2, body)


def test_ranks_connect_again_after_an_exchange_timed_out():
    def body(group):
        engine = ENGINES["a2a"](group)
        with engine.attach(source="peer") as balancer:
            balancer._staging._group = SimpleNamespace()  # as useless as after a timeout
            balancer._staging.exchange = lambda commit: setattr(balancer._staging, "_failure", "timed out")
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
            balancer.inbox.put(Signal.RECONNECTED)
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


def test_real_sockets_relay_a_vote_through_two_levels():
    def body(group):
        engine = SlotEngine(group, layout=[[[rank, (rank + 1) % 6] for rank in range(6)]])
        with engine.attach():
            engine.move_to(np.roll(engine.start_layout, 1, axis=1))
            group.barrier().wait()

    on_ranks(6, body)
