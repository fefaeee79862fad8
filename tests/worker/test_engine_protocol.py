"""An engine that routes and counts by itself."""

import numpy as np
import pytest
import torch
from slot_engine import SlotEngine
from thread_ranks import on_ranks, random_layout, same_sets

from eplb import EplbError
from eplb.worker import attach

PLAN = random_layout((2, 2, 4), 6, seed=1)


@pytest.mark.parametrize(("source", "per_slot"), [("host", False), ("host", True), ("peer", True)])
def test_slots_and_tables_change_together(source, per_slot):
    def body(group):
        engine = SlotEngine(group, per_slot=per_slot)
        with engine.attach(source=source):
            engine.move_to(PLAN)
        assert same_sets(engine.table.numpy(), PLAN)

    on_ranks(2, body)


def test_attach_can_move_to_a_saved_layout_first():
    def body(group):
        engine = SlotEngine(group)
        with engine.attach(layout=PLAN, self_test=lambda: torch.ones(1)) as balancer:
            engine.check()
            assert same_sets(engine.table.numpy(), PLAN)
            assert balancer.status()["version"] == 0

    on_ranks(2, body)


def test_an_unloaded_replica_is_refused_or_filled(caplog):
    def body(group):
        engine = SlotEngine(group)
        if group.rank():
            engine.slots[1, 3] = -1
        with pytest.raises(EplbError, match=r"1 replicas differ.*expert 0 of layer 1 on rank 1"):
            engine.attach()
        with engine.attach(replicas="fill"):
            engine.check()

    on_ranks(2, body)
    assert caplog.text.count("They were filled") == 1


def test_a_slot_that_repeats_an_expert_of_its_rank_gets_another():
    def body(group):
        engine = SlotEngine(group, layout=[[[0, 1, 1, 2], [3, 4, 5, 5]]] * 2)
        with engine.attach():
            engine.check()
            assert all(len(set(held)) == 4 for held in engine.table.flatten(0, 1).tolist())
            engine.move_to(PLAN)

    on_ranks(2, body)


def test_resume_takes_the_layout_that_a_reload_left():
    def body(group):
        engine = SlotEngine(group)
        with engine.attach() as balancer:
            engine.move_to(PLAN)
            balancer.pause()
            engine.slots.copy_(SlotEngine(group).slots)
            with pytest.raises(EplbError, match="layers, ranks, slots"):
                balancer.resume(engine.start_layout[:1])
            balancer.resume(engine.start_layout)
            engine.check()
            assert np.array_equal(engine.table, engine.start_layout)
            engine.move_to(PLAN)
            with pytest.raises(EplbError, match="not paused"):
                balancer.resume()

    on_ranks(2, body)


def test_a_joint_attach_works_after_one_rank_came_in_vain():
    def body(group):
        engine = SlotEngine(group)
        if group.rank() == 0:
            with pytest.raises(EplbError, match="waited in vain"):
                engine.attach(timeout=0.1)
        group.barrier().wait()
        with engine.attach():
            engine.move_to(PLAN)

    on_ranks(2, body)


def test_what_is_neither_a_module_nor_an_engine_is_refused():
    with pytest.raises(EplbError, match="cannot attach to a dict"):
        attach({})
