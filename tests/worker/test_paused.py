from contextlib import suppress

import pytest
import torch
from thread_ranks import Engine, on_ranks

from eplb import EplbError


def reload(engine):
    for layer, whole in zip(engine.layers, engine.whole, strict=True):
        layer.dispatcher.load("down", whole.down.mul_(-2))


@pytest.mark.parametrize("source", ["host", "peer"])
@pytest.mark.parametrize("steps_into_a_plan", [0, 1, 2, 3])
def test_a_reload_follows_the_live_layout_and_no_transfer_undoes_it(source, steps_into_a_plan):
    def body(group):
        engine = Engine(group)
        with engine.attach(source=source) as balancer:
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine.send(engine.plan(2))
            engine.wait_staged()
            engine.serve(steps_into_a_plan)
            with balancer.paused(weights_change=steps_into_a_plan > 0):
                assert balancer.status()["state"] == "paused"
                reload(engine)
            engine.serve_until(2)
            engine.send(engine.plan(3))
            engine.serve_until(3)
            engine()

    on_ranks(2, body)


def test_tables_are_written_again_after_a_sleep_and_passes_inside_are_not_counted():
    def body(group):
        engine = Engine(group, dispatch="static")
        with engine.attach(interval=2) as balancer:
            with balancer.paused(weights_change=False):
                engine.serve(3)
                engine.meet()  # as threads, these ranks share the lanes and the ones
                for layer in engine.layers:
                    dispatcher, collector = layer.dispatcher, layer.expert_load_collector
                    for buffer in (
                        dispatcher.state.table,
                        dispatcher.state.lanes,
                        collector.state.counts,
                        collector.state.ones,
                    ):
                        buffer.fill_(-7)
                    # Waking puts the weights at other addresses.
                    layer.experts.down.data = dispatcher.state.owner["down"] = layer.experts.down.clone()
                engine.meet()
            engine.serve(2)
            assert engine.uploads.get(timeout=60).total.sum(1).tolist() == [2 * 12 * 2] * 3
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine()

    on_ranks(2, body)


def test_a_reload_outside_a_pause_is_refused():
    def body(group):
        engine = Engine(group)
        with engine.attach(), pytest.raises(EplbError, match="paused"):
            engine.layers[0].dispatcher.load("down", torch.zeros(8, 4, 8))

    on_ranks(1, body)


def test_a_failed_reload_ends_balancing_rather_than_mixing_old_and_new_weights():
    def body(group):
        engine = Engine(group)
        with engine.attach() as balancer:
            with suppress(OSError), balancer.paused():
                if engine.rank:
                    raise OSError("disk")
            engine.serve(3)
            return balancer.status()["state"]

    assert on_ranks(2, body) == ["running", "stopped"]


def test_frequent_pauses_do_not_stop_the_reports():
    def body(group):
        engine = Engine(group, layers=1)
        with engine.attach(interval=4) as balancer:
            for _ in range(4):
                engine.serve(3)
                with balancer.paused():
                    pass
            assert [engine.uploads.get(timeout=60).steps for _ in range(3)] == [1, 2, 3]

    on_ranks(1, body)


def test_a_closed_balancer_neither_undoes_a_reload_nor_takes_the_next_ones_counts():
    def body(group):
        engine = Engine(group)
        with engine.attach(vote_every=1) as old:
            engine.send(engine.plan(1))
            engine.wait_staged()
            engine.serve(1)
        reload(engine)
        engine.serve(2)
        engine.uploads.queue.clear()
        with engine.attach(interval=1) as new:
            engine()
            old.step()
            new.step()
            assert engine.uploads.get(timeout=60).total.sum() == 3 * 12 * 2

    on_ranks(2, body)


def test_a_rank_may_close_before_the_others_and_stop_stepping():
    def body(group):
        engine = Engine(group)
        with engine.attach() as balancer:
            engine.send(engine.plan(1))
            engine.wait_staged()
            engine.meet()
            if engine.rank:
                balancer.close()
            for _ in range(6):
                engine()
                if not engine.rank:
                    balancer.step()
            return balancer.status()["version"]

    assert on_ranks(2, body) == [0, 0]
