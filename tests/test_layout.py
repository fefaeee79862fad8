import tracemalloc

import numpy as np
import pytest

import eplb
from eplb.core import (
    arrivals,
    check_layout,
    interleaved_layout,
    keep_slots,
    mean_over_peak,
    node_of_ranks,
    slots_per_rank,
    survivable,
)
from eplb.planner import rank_load


def test_balance_is_over_ranks_within_each_step_and_layer():
    layout = np.array([[[0], [1]]] * 2)
    # Summed over layers or over steps, this load would look perfectly even.
    load = np.array([[[3, 1], [1, 3]], [[1, 3], [3, 1]]])
    assert eplb.balance(load, layout) == pytest.approx(2 / 3)


def test_replicas_split_evenly_and_empty_slots_ranks_and_steps_do_not_count():
    assert eplb.balance([[6, 1, 3]], [[[0, 1], [0, 2]]]) == pytest.approx(5 / 6)
    assert eplb.balance([[[6, 1, 3]], [[0, 0, 0]]], [[[0, 1, -1], [0, 2, -1], [-1, -1, -1]]]) == pytest.approx(5 / 6)


@pytest.mark.parametrize(
    ("load", "layout", "cause"),
    [
        ([[1, np.nan]], [[[0], [1]]], "NaN"),
        ([[1, -1]], [[[0], [1]]], "negative"),
        ([1, 1], [[[0], [1]]], "shape"),
        ([[1, 1], [1]], [[[0], [1]]], "rectangular"),
        ([[1, 1]], [[[0], [0]]], "no slot for expert 1"),
        ([[1, 1]], [[[0], [2]]], "expert 2"),
        ([[1, 1]] * 2, [[[0], [1]]], "2 layers"),
    ],
)
def test_bad_arrays_are_named_with_their_cause(load, layout, cause):
    with pytest.raises(eplb.EplbError, match=cause) as refused:
        eplb.balance(load, layout)
    assert isinstance(refused.value, ValueError)


@pytest.mark.parametrize(("experts", "ranks", "spare"), [(10, 4, 0), (256, 72, 1), (4, 9, 0), (8, 2, 4)])
def test_start_layouts_are_valid_when_counts_do_not_divide(experts, ranks, spare):
    layout = interleaved_layout(2, experts, ranks, slots_per_rank(experts, ranks, spare))
    assert check_layout(layout, experts).shape == (2, ranks, -(-experts // ranks) + spare)


def test_survivors_keep_their_slots():
    assert keep_slots(np.array([[0, 1, 2]]), np.array([[2, 5, 0]])).tolist() == [[0, 5, 2]]


def test_emptying_a_slot_is_no_move_and_filling_one_is():
    before, after = np.array([[0, 1, 2], [-1, -1, -1], [3, 4, -1]]), np.array([[-1, -1, -1], [2, 0, 1], [5, 3, -1]])
    assert arrivals(before, after).sum(1).tolist() == [0, 3, 1]
    assert keep_slots(before, after).tolist() == [[-1, -1, -1], [2, 0, 1], [3, 5, -1]]


def test_arrivals_and_kept_slots_agree_with_sets():
    rng = np.random.default_rng(0)
    before, after = np.maximum(rng.permuted(np.tile(np.arange(-3, 7), (2, 40, 5, 1)), axis=-1)[..., :4], -1)
    arrived, kept = arrivals(before, after), keep_slots(before, after)
    for rank in np.ndindex(40, 5):
        assert set(after[rank][arrived[rank]]) == set(after[rank]) - set(before[rank]) - {-1}
        assert sorted(kept[rank]) == sorted(after[rank])
        assert all(
            new == old for old, new in zip(before[rank], kept[rank], strict=True) if old in after[rank] and old >= 0
        )


def test_memory_is_linear_in_the_slots():
    layout = interleaved_layout(4, 4096, 2, 2049)
    tracemalloc.start()
    keep_slots(layout, layout[:, ::-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * layout.nbytes


@pytest.mark.parametrize(("ranks", "nodes"), [(6, 1), (6, 2), (7, 3), (4, 4)])
def test_nearest_is_the_own_replica_then_the_first_on_the_node_then_any(ranks, nodes):
    rng, node = np.random.default_rng(ranks), node_of_ranks(ranks, nodes)
    layout, load = rng.integers(-1, 6, (20, ranks, 2)), rng.integers(0, 50, (3, 20, 6))
    expected = np.zeros((3, 20, ranks))
    for layer, expert, sender in np.ndindex(20, 6, ranks):
        holders = np.nonzero(layout[layer] == expert)[0]
        near = holders[node[holders] == node[sender]]
        takers = [sender] if sender in holders else near[:1] if 0 < len(near) < len(holders) else holders
        for taker in takers:
            expected[:, layer, taker] += load[:, layer, expert] / ranks / len(takers)
    assert rank_load(load, layout, "nearest", nodes) == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1, 1e-3, 1e300])
def test_balance_under_split_takes_loads_of_any_scale(scale):
    layout = [[[0, 1, -1], [0, 2, -1], [-1, -1, -1]]]
    assert eplb.balance(np.array([[6, 1, 3]]) * scale, layout, dispatch="split") == pytest.approx(1)


@pytest.mark.parametrize("argument", [{"dispatch": "lp"}, {"nodes": 0}, {"nodes": 3}, {"nodes": 1.0}])
def test_an_unknown_rule_or_impossible_nodes_are_refused(argument):
    with pytest.raises(eplb.EplbError, match=next(iter(argument))):
        eplb.balance([[1, 1]], [[[0], [1]]], **argument)


def test_steps_count_by_their_weight():
    assert mean_over_peak(np.array([[[1, 1]], [[2, 0]], [[0, 0]]]), np.array([1, 3, 9])) == pytest.approx(2.5 / 4)


def test_a_loss_is_survivable_when_every_layer_keeps_every_expert():
    layout = np.array([[[0, 1], [0, 2], [1, 2], [-1, -1]], [[0, 1], [0, 1], [1, 2], [-1, -1]]])
    assert survivable(layout).tolist() == [True, True, False, True]
    assert survivable(layout[:1], [0, 0, 1, 1]).tolist() == [False, True]
