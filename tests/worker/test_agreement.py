"""All ranks switch at the same step, or none does."""

import numpy as np
import pytest
from thread_ranks import Engine, on_ranks, same_sets, wait_until

from eplb.worker import _migration


def agree(histories):
    return all(history == histories[0] for history in histories)


@pytest.mark.parametrize("source", ["host", "peer"])
def test_late_plan_commits_on_all_ranks_or_none(source):
    def body(group):
        engine = Engine(group)
        with engine.attach(source=source) as balancer:
            if engine.rank:
                engine.send(engine.plan(1))
                engine.wait_staged()
            engine.serve(10)
            assert balancer.status()["version"] == 0
            if not engine.rank:
                engine.send(engine.plan(1))
            return engine.serve_until(1)

    assert agree(on_ranks(3, body))


@pytest.mark.parametrize("source", ["host", "peer"])
def test_ranks_with_different_plans_wait_for_one_that_all_have(source):
    def body(group):
        engine = Engine(group)
        with engine.attach(source=source) as balancer:
            engine.send(engine.plan(1 + (engine.rank == 2)))
            engine.wait_staged()
            engine.serve(10)
            assert balancer.status()["version"] == 0
            engine.send(engine.plan(3))
            history = engine.serve_until(1)
            assert same_sets(engine.layout, engine.plan(3))
            return history

    assert agree(on_ranks(3, body))


def test_plan_lost_on_one_rank_is_dropped_with_a_reason(monkeypatch):
    monkeypatch.setattr(_migration, "MOST_STEPS_STAGED", 3)

    def body(group):
        engine = Engine(group, layers=1)
        with engine.attach() as balancer:
            if engine.rank:
                engine.send(engine.plan(1))
                engine.wait_staged()
            while not balancer._slots.membership.gather(balancer.status()["last_error"])[1]:
                engine.serve(1)
            return balancer.status()

    lost, waiting = on_ranks(2, body)
    assert lost["version"] == waiting["version"] == 0
    assert "never had it ready" in waiting["last_error"]
    assert not waiting["plan_pending"]


def test_repeated_and_stale_plans_move_nothing_more():
    def body(group):
        engine = Engine(group)
        with engine.attach() as balancer:
            for _ in range(1 + 2 * engine.rank):
                engine.send(engine.plan(1))
            engine.serve_until(1)
            done = balancer.status()
            engine.send(engine.plan(1), base_version=0)
            engine.send(engine.plan(2), base_version=0)
            wait_until(balancer.inbox.empty)
            engine.serve(10)
            assert balancer.status() == {**done, "steps": done["steps"] + 10}

    on_ranks(2, body)


@pytest.mark.parametrize("source", ["host", "peer"])
def test_a_large_plan_goes_as_several_commits_into_the_same_addresses(source):
    def body(group):
        engine = Engine(group, experts=12, layers=2, spare_slots=0)
        tensors = [
            t for layer in engine.layers for t in (layer.dispatcher.state.table, *layer.dispatcher.weights.values())
        ]
        addresses, start = [tensor.data_ptr() for tensor in tensors], engine.layout
        with engine.attach(source=source, staging_bytes=450) as balancer:
            engine.send(engine.plan(1))
            history, status = engine.serve_until(1), balancer.status()
        new = sum(len(np.setdiff1d(a[engine.rank], b[engine.rank])) for a, b in zip(engine.layout, start, strict=True))
        assert status["version"] > 2
        assert (status["experts_moved"], status["bytes_moved"]) == (new, new * 384)
        assert [tensor.data_ptr() for tensor in tensors] == addresses
        assert same_sets(engine.layout, engine.plan(1))
        return history

    assert agree(on_ranks(3, body))


def test_bytes_per_step_are_capped():
    def body(group):
        engine = Engine(group, layers=2)
        with engine.attach() as balancer:
            engine.send(engine.plan(1), max_bytes_per_step=384 / 5)
            moved = []
            while not balancer.status()["plans_committed"]:
                engine.serve(1)
                moved.append(balancer.status()["experts_moved"])
        assert moved[-1] > 1
        assert (np.subtract(moved[5:], moved[:-5]) <= 1).all()

    on_ranks(2, body)
