import functools
import itertools

import numpy as np
import pytest
from scipy.optimize import linprog

import eplb


def random_layout(rng, experts, ranks, slots):
    spare = rng.integers(experts, size=ranks * slots - experts)
    return rng.permutation(np.concatenate([np.arange(experts), spare])).reshape(ranks, slots)


def optimal_peak(counts, layout):
    """The linear program over tokens per slot, with the peak as its last variable."""
    ranks, slots = layout.shape
    served = np.c_[layout.ravel() == np.arange(len(counts))[:, None], np.zeros(len(counts))]
    below_peak = np.c_[np.repeat(np.eye(ranks), slots, axis=1), -np.ones(ranks)]
    return linprog(np.eye(layout.size + 1)[-1], below_peak, np.zeros(ranks), served, counts).fun


@pytest.mark.parametrize("seed", range(60))
def test_split_serves_every_token_at_the_linear_programs_peak(seed):
    rng = np.random.default_rng(seed)
    ranks, slots = rng.integers(1, 17), rng.integers(1, 7)
    experts = rng.integers(max(1, ranks * slots // 3), ranks * slots + 1)
    layout = random_layout(rng, experts, ranks, slots)
    counts = rng.poisson(rng.lognormal(rng.uniform(0, 10), 1, experts))

    tokens = eplb.split(counts[None], layout[None])[0]

    assert tokens.min() >= 0
    assert np.array_equal(np.bincount(layout.ravel(), tokens.ravel()), counts)
    assert tokens.sum(1).max() == np.ceil(optimal_peak(counts, layout) - 1e-6)


@pytest.mark.parametrize(
    ("load", "cause"),
    [([[1.5, 2]], "whole tokens"), ([[[1, 2]], [[1, 2]]], "one step"), ([[1, 2], [1, 2]], "layers")],
)
def test_split_names_what_is_wrong_with_its_load(load, cause):
    with pytest.raises(eplb.EplbError, match=cause):
        eplb.split(load, [[[0], [1]]])


def test_empty_slots_and_down_ranks_get_no_tokens():
    assert eplb.split([[10, 2]], [[[0, -1], [-1, -1], [1, 0]]]).tolist() == [[[6, 0], [0, 0], [2, 4]]]


def peak_time(tokens, wake_cost):
    return (tokens + wake_cost * (tokens > 0)).sum(-1).max()


def fastest(counts, layout, wake_cost):
    """By trying every way to divide every expert."""
    ways = []
    for expert, count in enumerate(counts):
        slots = np.flatnonzero(layout == expert)
        shares = [share for share in itertools.product(range(count + 1), repeat=len(slots)) if sum(share) == count]
        ways.append(np.array(shares) @ np.eye(layout.size, dtype=int)[slots])
    tokens = functools.reduce(lambda a, b: (a[:, None] + b).reshape(-1, layout.size), ways).reshape(-1, *layout.shape)
    return (tokens + wake_cost * (tokens > 0)).sum(-1).max(-1).min()


@pytest.mark.parametrize("wake_cost", [1, 4, 300])
def test_with_a_wake_cost_the_split_keeps_every_token_and_is_nearly_always_the_fastest(wake_cost):
    rng, misses = np.random.default_rng(wake_cost), 0
    for _ in range(100):
        layout = rng.permutation([*range(7), *rng.integers(-1, 7, 5)]).reshape(4, 3)
        counts = rng.integers(0, 9, 7)
        [tokens], [awake] = (eplb.split([counts], [layout], wake_cost=cost) for cost in (wake_cost, 0))
        assert tokens.min() >= 0
        assert np.bincount(layout.ravel() + 1, tokens.ravel()).tolist() == [0, *counts]
        assert peak_time(tokens, wake_cost) <= peak_time(awake, wake_cost)
        misses += peak_time(tokens, wake_cost) > fastest(counts, layout, wake_cost)
    assert misses <= 3


def test_a_replica_sleeps_unless_waking_it_lowers_the_peak_time():
    layout = [[[0, 1], [2, 0], [3, 1]]]
    assert eplb.split([[400, 0, 50, 0]], layout, wake_cost=100)[0, :2].tolist() == [[275, 0], [50, 125]]
    assert eplb.split([[100, 0, 50, 0]], layout, wake_cost=100)[0, :2].tolist() == [[100, 0], [50, 0]]
    assert np.count_nonzero(eplb.split([[400, 0, 50, 900]], layout, wake_cost=100)) == 3


@pytest.mark.parametrize("wake_cost", [-1, float("nan"), 1e30, "300"])
def test_a_wake_cost_that_is_no_number_of_tokens_is_refused(wake_cost):
    with pytest.raises(eplb.EplbError, match="wake_cost"):
        eplb.split([[1, 2]], [[[0], [1]]], wake_cost=wake_cost)


def test_counts_whose_sum_would_overflow_are_refused():
    layout = np.stack([np.arange(2048)] * 2)[None]
    with pytest.raises(eplb.EplbError, match="tokens in all"):
        eplb.split(np.full((1, 2048), 2.0**53), layout)
    assert eplb.split(np.full((1, 2048), 2.0**50), layout).sum(-1).tolist() == [[2**60, 2**60]]
