import copy
import tracemalloc

import numpy as np
import pytest
from optimum import best_peak
from planner_loads import skewed, window

import eplb
from eplb import Planner
from eplb.core import arrivals, contiguous_layout, interleaved_layout, replica_counts
from eplb.planner import rank_load


def nodes_of_groups(layout, nodes, groups, experts):
    """[layers, groups]: on how many nodes each group is."""
    held = layout.reshape(len(layout), nodes, -1) // (experts // groups)
    return (held[..., None] == np.arange(groups)).any(2).sum(1)


@pytest.mark.parametrize(
    ("experts", "ranks", "slots"),
    [(4, 3, 2), (5, 4, 2), (4, 6, 2), (5, 6, 2), (7, 5, 2), (4, 8, 2), (7, 3, 3), (6, 4, 3), (10, 2, 5)],
)
def test_peak_is_within_five_percent_of_the_optimum_and_the_bound_is_below_it(experts, ranks, slots):
    load = np.concatenate([skewed(experts, 12, experts, sigma) for sigma in (0.3, 1, 2)])
    plan, optimum = Planner(ranks, slots).plan(load), best_peak(load, ranks, slots)
    assert (rank_load(load, plan.layout).max(1) <= 1.05 * optimum).all()
    assert (plan.peak_bound <= optimum * (1 + 1e-9)).all()


def test_a_total_is_fitted_almost_exactly():
    assert Planner(32, 9, groups=8).plan(skewed(0, experts=256)).balance_after > 0.999


def test_bound_shows_that_one_hot_expert_leaves_nothing_to_gain():
    plan = Planner(4, 2).plan([[100, 1, 2, 3, 4, 5, 6, 7]])
    assert plan.peak_bound == pytest.approx([101])
    assert plan.balance_after == pytest.approx(plan.balance_bound)


def test_live_plan_nears_a_fresh_one_with_a_fraction_of_its_moves():
    load, start = skewed(1), contiguous_layout(4, 64, 8, 9)
    plan = Planner(8, 9).plan(load, start)
    assert plan.balance_before == pytest.approx(eplb.balance(load, start))
    assert plan.balance_after > 0.98 > 0.85 > plan.balance_before
    assert plan.moves < start.size / 5


def test_live_plan_changes_replica_counts_with_two_slots_per_rank():
    load = skewed(2, layers=12)
    live = Planner(40, 2).plan(load, contiguous_layout(12, 64, 40, 2))
    assert live.balance_after > 0.95 * Planner(40, 2).plan(load).balance_after


@pytest.mark.parametrize("steps", [1, 4, 100])
@pytest.mark.parametrize(("ranks", "slots"), [(8, 9), (24, 3)])
def test_steady_traffic_settles_to_zero_moves(steps, ranks, slots):
    rng, planner, moves = np.random.default_rng(3), Planner(ranks, slots), []
    layout = contiguous_layout(4, 64, ranks, slots)
    for _ in range(40):
        plan = planner.plan(window(rng, skewed(3) * (100 if steps == 1 else 1), steps), layout)
        layout = plan.layout
        moves.append(plan.moves)
    assert moves[0] > 0
    assert moves[-10:] == [0] * 10


def test_a_change_after_long_steady_traffic_is_followed_at_once():
    rng, planner, layout = np.random.default_rng(4), Planner(8, 9), None
    for seed in [4] * 20 + [5]:
        plan = planner.plan(window(rng, skewed(seed)), layout)
        layout = plan.layout
    assert eplb.balance(skewed(5), layout) > 0.95 > plan.balance_before


def test_earlier_windows_help_against_noise():
    rng, rates, scores = np.random.default_rng(5), skewed(5, layers=16) / 20, []
    windows = [window(rng, rates, 3) for _ in range(12)]
    for remembers in (True, False):
        planner, layout = Planner(8, 9), None
        for load in windows:
            layout = (planner if remembers else Planner(8, 9)).plan(load, layout).layout
        scores.append(eplb.balance(rates, layout))
    assert scores[0] > scores[1] + 0.02


@pytest.mark.parametrize("steps", [1, 2, 200])
def test_the_plan_and_its_balance_follow_the_steps_that_take_the_time(steps):
    rng, start = np.random.default_rng(21), contiguous_layout(4, 64, 8, 9)
    load = np.concatenate([window(rng, skewed(21) * 10, steps), window(rng, skewed(22) * 10, 1)])
    plan = Planner(8, 9).plan(load, start, weights=[1] * steps + [1000 * steps])
    assert plan.balance_after == pytest.approx(eplb.balance(load[-1], plan.layout), abs=0.001)
    assert plan.balance_after > 0.97


def test_experts_that_rose_together_in_an_earlier_change_are_parted():
    even = np.full((8, 64), 1000.0)
    risen = even * np.where(np.arange(64) % 8 == 0, 3, 1)
    planner, start = Planner(8, 8, min_gain=0), interleaved_layout(8, 64, 8, 8)  # one rank has all that rise
    for load in (even, risen):
        planner.plan(load, start)
    assert eplb.balance(risen, planner.plan(even, start).layout) > 0.8 > 2 * eplb.balance(risen, start) - 0.1


def test_a_routing_group_is_spread_over_ranks_before_it_has_ever_risen():
    even, start = np.full((1, 64), 1000.0), contiguous_layout(1, 64, 8, 8)  # each rank has one whole group
    layout = Planner(8, 8, groups=8, min_gain=0).plan(even, start).layout
    assert max(np.bincount(row // 8).max() for row in layout[0]) <= 5


@pytest.mark.parametrize(("ranks", "slots"), [(144, 2), (320, 1)])
def test_a_wide_layout_on_steady_traffic_is_as_good_as_one_made_anew(ranks, slots):
    rng, rates = np.random.default_rng(23), skewed(23, experts=256) * 5
    planner, layout = Planner(ranks, slots), contiguous_layout(4, 256, ranks, slots)
    for _ in range(3):
        layout = planner.plan(window(rng, rates), layout).layout
    following, anew = window(rng, rates, 64), Planner(ranks, slots).plan(rates).layout
    assert eplb.balance(following, layout) > eplb.balance(following, anew) - 0.005


def test_memory_is_linear_in_the_experts():
    load = window(np.random.default_rng(24), skewed(24, 1, 8192), 2)
    Planner(2, 3).plan(load[..., :4], contiguous_layout(1, 4, 2, 3))
    tracemalloc.start()
    Planner(2, 4097).plan(load, contiguous_layout(1, 8192, 2, 4097))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1000 * 8192


def test_layers_keep_their_own_numbers_of_slots_through_a_drain():
    planner, load = Planner(8, 12, layer_slots=[10, 12, 11, 10]), skewed(25)
    layout = planner.plan(load).layout
    for down in ([3], []):
        planner.down_ranks = down
        plan = planner.plan(load, layout)
        layout = plan.layout
        assert (layout >= 0).sum(2).tolist() == [
            [slots * (rank not in down) for rank in range(8)] for slots in (10, 12, 11, 10)
        ]
        assert plan.balance_after > 0.96


def test_experts_that_rise_together_are_parted():
    bursts = np.repeat(np.eye(4), 4, axis=1)  # each step wakes one block of four, so the totals are even
    load = np.tile(10 + 50 * bursts, (6, 1))[:, None]
    plan = Planner(4, 4).plan(load, contiguous_layout(1, 16, 4, 4))
    assert plan.balance_before < 0.5
    assert plan.balance_after == pytest.approx(1)


def test_total_gives_the_mean_when_the_steps_are_a_sample():
    rng, rates = np.random.default_rng(6), skewed(6, layers=16) / 20
    steps = window(rng, rates, 400)
    with_total, without = (Planner(8, 9).plan(steps[:3], total=total).layout for total in (steps.sum(0), None))
    assert eplb.balance(rates, with_total) > eplb.balance(rates, without) + 0.03


def test_a_dry_run_on_a_copy_leaves_no_trace():
    planners = Planner(8, 9), Planner(8, 9)
    start, _ = (planner.plan(skewed(7)).layout for planner in planners)
    copy.deepcopy(planners[0]).plan(skewed(8), start)
    assert np.array_equal(*(planner.plan(skewed(9), start).layout for planner in planners))


def test_a_plan_from_nothing_ignores_earlier_windows():
    planner = Planner(8, 9)
    planner.plan(skewed(7))
    assert np.array_equal(planner.plan(skewed(8)).layout, Planner(8, 9).plan(skewed(8)).layout)


@pytest.mark.parametrize("nodes", [1, 2])
def test_layers_without_load_keep_their_layout(nodes):
    start, load = interleaved_layout(4, 64, 8, 9), skewed(10)
    load[:2] = 0
    idle, half = (Planner(8, 9, nodes, 4).plan(counts, start) for counts in (load * 0, load))
    assert (idle.moves, idle.gain, idle.layout.tolist()) == (0, 0, start.tolist())
    assert arrivals(start, half.layout).any((1, 2)).tolist() == [False, False, True, True]


def test_a_dearer_move_means_fewer_and_a_high_minimum_gain_none():
    load, start = skewed(11), contiguous_layout(4, 64, 8, 9)
    moves = [Planner(8, 9, move_cost=cost).plan(load, start).moves for cost in (0, 0.02, 0.2, 50)]
    assert moves[0] > moves[1] > moves[2] > moves[3] == 0
    assert np.array_equal(Planner(8, 9, min_gain=0.9).plan(load, start).layout, start)


@pytest.mark.parametrize("limit", [{"max_moves": 4}, {"max_moves_per_rank": 1}])
def test_scarce_moves_go_to_the_layer_that_gains_most(limit):
    load, start = skewed(12, sigma=0.2), contiguous_layout(4, 64, 8, 8)
    load[3, :4] *= 10
    plan = Planner(8, 8, **limit).plan(load, start)
    assert arrivals(start, plan.layout)[3, 0].sum() == limit.get("max_moves", 2) // 2


def test_repair_moves_only_what_is_missing():
    broken = contiguous_layout(1, 64, 8, 9)
    broken[0, 0, 3] = broken[0, 0, 4]
    broken[0, 5, 2] = -1
    plan = Planner(8, 9, max_moves=0).plan(skewed(13, layers=1), broken)
    assert plan.moves == 2
    assert replica_counts(plan.layout, 64).min() == 1


def test_groups_stay_on_one_node_when_asked():
    load = skewed(14)
    local, free = (Planner(8, 9, 4, 8, group_locality=asked).plan(load) for asked in (True, False))
    assert (nodes_of_groups(local.layout, 4, 8, 64) == 1).all()
    assert local.balance_after == pytest.approx(local.balance_bound, abs=0.02)
    assert free.balance_after > local.balance_after


def test_whole_groups_change_nodes_when_that_pays():
    load = np.full((1, 64), 100.0)
    load[0, :16] *= 4
    plan = Planner(8, 9, 4, 8, group_locality=True).plan(load, contiguous_layout(1, 64, 8, 9))
    assert (nodes_of_groups(plan.layout, 4, 8, 64) == 1).all()
    assert plan.balance_after == pytest.approx(0.7, abs=0.03)


def test_scattered_groups_come_home_a_few_layers_at_a_time_under_a_limit():
    planner, layout = Planner(8, 9, 2, 4, max_moves=100, group_locality=True), interleaved_layout(4, 64, 8, 9)
    for _ in range(4):
        plan = planner.plan(skewed(15), layout)
        layout = plan.layout
        assert plan.moves <= 100
    assert (nodes_of_groups(layout, 2, 4, 64) == 1).all()


def test_a_dearer_move_between_nodes_means_fewer_of_them():
    load, start = skewed(16, layers=12), contiguous_layout(12, 64, 16, 5)
    layouts = (Planner(16, 5, 2, cross_node_cost=cost).plan(load, start).layout for cost in (1, 20))
    cheap, dear = (arrivals(start.reshape(12, 2, -1), layout.reshape(12, 2, -1)).sum() for layout in layouts)
    assert dear < cheap / 2


@pytest.mark.parametrize("current", [None, contiguous_layout(4, 64, 8, 9)])
def test_load_follows_rank_speed(current):
    speed, load = np.array([0.5, 1, 1, 1, 1, 1, 1.5, 1.5]), skewed(17)
    plan = Planner(8, 9, rank_speed=speed).plan(load, current)
    assert rank_load(load, plan.layout) / load.sum(1, keepdims=True) == pytest.approx(
        np.tile(speed / 8.5, (4, 1)), 0.15
    )
    assert plan.balance_after > 0.96


def test_losing_a_rank_moves_little_more_than_its_experts_and_it_can_come_back():
    planner, load = Planner(8, 10), skewed(18)
    layout = planner.plan(load).layout
    planner.down_ranks = [2]
    without = planner.plan(load, layout)
    planner.down_ranks = []
    again = planner.plan(load, without.layout)
    assert (without.layout[:, 2] == -1).all()
    assert without.moves < layout.size / 3
    assert min(without.balance_after, again.balance_after) > 0.96
    assert again.layout.min() == 0


def test_slot_budget_goes_to_the_layers_that_gain_most_and_then_stays():
    load = skewed(19, sigma=0.1)
    load[1, 5] *= 60
    load[3] = 0
    planner = Planner(8, 12, slot_budget=33)
    plan = planner.plan(load)
    assert (plan.layout[:, 0] >= 0).sum(1).tolist() == [8, 9, 8, 8]
    assert plan.balance_after > 0.97
    assert np.array_equal(planner.plan(load[::-1], plan.layout).layout < 0, plan.layout < 0)


def test_wake_cost_evens_out_the_experts_that_small_batches_wake():
    rng, rates = np.random.default_rng(20), skewed(20, layers=8, sigma=1.5) / 200
    seen, following = window(rng, rates, 48), window(rng, rates, 200)
    layouts = (Planner(8, 8, wake_cost=cost).plan(seen).layout for cost in (0, 30))
    blind, aware = (eplb.balance(following + 30 * (following > 0), layout) for layout in layouts)
    assert aware > blind + 0.03


@pytest.mark.parametrize(
    ("options", "arguments", "cause"),
    [
        ({}, {"load": [[1, np.nan, 1, 1]]}, "NaN"),
        ({}, {"load": [[1, -1, 1, 1]]}, "negative"),
        ({}, {"load": [[1e308] * 4]}, "too large"),
        ({}, {"load": [1, 1, 1, 1]}, "shape"),
        ({}, {"load": [[1] * 7]}, "too few slots"),
        ({}, {"load": [[1] * 2]}, "too many slots"),
        ({}, {"total": [[1] * 5]}, "total has shape"),
        ({}, {"current": [[0, 1, 2], [1, 2, 3]]}, "shape"),
        ({}, {"current": [[[0, 1, 2], [1, 2]]]}, "rectangular"),
        ({}, {"current": [[[0, 1, 2], [1, 2, 3.5]]]}, "integers"),
        ({}, {"current": [[[0, 1, 2], [1, 2, 4]]]}, "expert 4"),
        ({"ranks": 0}, {}, "ranks is 0"),
        ({"nodes": 3}, {}, "nodes"),
        ({"groups": 3}, {}, "groups"),
        ({"nodes": 2, "group_locality": True}, {}, "group_locality"),
        ({"max_moves": 1.5}, {}, "max_moves"),
        ({"move_cost": np.nan}, {}, "move_cost"),
        ({"rank_speed": [1, 0]}, {}, "rank_speed"),
        ({"down_ranks": [1]}, {}, "too few slots"),
        ({"down_ranks": [0, 1]}, {}, "every rank"),
        ({"slot_budget": 1}, {}, "slot_budget"),
        ({"wake_cost": 1e308}, {}, "wake_cost"),
        ({"cross_node_cost": 1e40}, {}, "cross_node_cost"),
        ({"move_cost": 10**400}, {}, "move_cost"),
        ({"away_cost": -1}, {}, "away_cost"),
        ({"ranks": 10**12}, {}, "ranks is"),
        ({"ranks": 2**16, "slots_per_rank": 2**16}, {}, "slots that a layout may have"),
        ({"rank_speed": [1, np.inf]}, {}, "rank_speed"),
        ({"dispatch": "lp"}, {}, "dispatch"),
        ({"survive": True}, {}, "survive"),
        ({"survive": "node", "group_locality": True}, {}, "Choose one"),
        ({"layer_slots": [2, 2]}, {}, "layer_slots"),
        ({"layer_slots": [4]}, {}, "layer_slots"),
        ({"layer_slots": [1]}, {}, "too few slots"),
        ({"layer_slots": [2], "slot_budget": 2}, {}, "only one"),
        ({}, {"weights": [1, 1]}, "weights"),
        ({}, {"weights": [0]}, "weights"),
        ({}, {"weights": [np.nan]}, "weights"),
        ({"pinned": [1]}, {}, "pinned"),
        ({"pinned": {4: 0}}, {}, "expert in pinned"),
        ({"pinned": {0: "some"}}, {}, "rank in pinned"),
        ({"pinned": dict.fromkeys(range(3), "all")}, {}, "Pin fewer"),
    ],
)
def test_bad_input_raises_an_error_that_names_the_cause(options, arguments, cause):
    with pytest.raises(eplb.EplbError, match=cause) as raised:
        Planner(**{"ranks": 2, "slots_per_rank": 3, **options}).plan(**{"load": [[1, 2, 3, 4]], **arguments})
    assert isinstance(raised.value, ValueError)
