"""One set of faults, through each plug-in's own hooks. Every pass is checked, so each ends right or with an error."""

from functools import partial

import pytest
from stand_in_engines import ENGINES, EXPERTS, START, on_engine
from thread_ranks import random_layout

from eplb.worker import _vote

FIRST, SECOND = (random_layout(START.shape, EXPERTS, seed) for seed in (3, 4))


@pytest.fixture(params=ENGINES)
def run(request, stand_ins, monkeypatch):
    monkeypatch.setattr(_vote, "LEAST_WAIT_SECONDS", 0.05)
    return partial(on_engine, request.param)


def test_a_host_that_is_one_pass_ahead_switches_at_the_same_pass(run):
    def body(rank):
        for layout in (FIRST, SECOND):
            rank.move_to(layout, stall=0.002 * rank.number)

    run(body, ahead=1)


@pytest.mark.parametrize("ahead", [0, 1])
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_stalls_at_a_meeting_costs_no_answer(run, late, ahead):
    def body(rank):
        rank.serve()
        rank.send(FIRST)
        for _ in range(4):
            rank.serve(stall=0.12 if rank.number == late else 0.005)
        rank.serve_until(FIRST, stall=0.005)
        rank.move_to(SECOND, stall=0.002 * rank.number)

    run(body, ahead=ahead)


@pytest.mark.parametrize("ahead", [0, 1])
def test_an_engine_that_skips_its_step_on_one_rank_still_balances(run, ahead):
    def body(rank):
        rank.send(FIRST)
        for _ in range(40):
            rank.serve(step=not rank.number, stall=0.001)
        rank.serve_until(FIRST)

    run(body, ahead=ahead)


def test_an_idle_rank_switches_with_the_busy_one(run):
    def body(rank):
        for layout in (FIRST, SECOND):
            rank.move_to(layout, idle=rank.number == 1)

    run(body, ahead=1)


def test_an_update_of_one_layer_lands_in_the_right_slots_and_no_move_undoes_it(run):
    def body(rank):
        rank.move_to(FIRST)
        rank.reload({1: 3})
        rank.serve_until(FIRST)  # by itself
        rank.move_to(SECOND)

    run(body)


def test_a_reload_that_fails_on_one_rank_gives_the_engines_error_and_the_next_one_is_right(run):
    def body(rank):
        rank.move_to(FIRST)
        with pytest.raises(OSError, match="cut short"):
            rank.reload({0: 2, 1: None if rank.number else 2})
        rank.reload({0: 3, 1: 3})
        rank.serve()
        rank.move_to(SECOND)

    run(body)


def test_a_reload_after_a_rank_has_stopped_balancing_still_fills_the_spare_slots(run):
    def die():
        raise SystemExit("broken")

    def body(rank):
        rank.serve()
        if rank.number:
            rank.balancer._migration.advance = die
        rank.send(FIRST)
        while not all(rank.balancer._slots.membership.gather(rank.balancer.status()["state"] == "stopped")[1:]):
            rank.serve()
        rank.reload({0: 2, 1: 2})
        for _ in range(5):
            rank.serve()

    run(body)


@pytest.mark.parametrize("level", [1, 2])
def test_what_a_sleep_wiped_is_written_before_the_next_pass(run, level):
    def body(rank):
        rank.move_to(FIRST)
        rank.sleep(level)
        if level == 2:
            rank.reload({0: 2, 1: 2})
        rank.serve_until(FIRST)
        rank.move_to(SECOND)

    run(body)
