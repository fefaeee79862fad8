import numpy as np
import pytest
import torch
from thread_ranks import random_layout

import eplb
from eplb.worker import DynamicDispatcher, start_layout


def routed(layout, ids, rank=0, mode="ag", dispatch="level", wake_cost=0, **options):
    """Rows for each slot, once every row is known to have reached its expert."""
    made = {"num_experts": layout.max() + 1, "rank": rank, "mode": mode, "dispatch": dispatch, "wake_cost": wake_cost}
    slots = DynamicDispatcher({"w": torch.zeros(layout.shape[1])}, layout, **made).route(torch.tensor(ids), **options)
    assert np.array_equal(layout.ravel()[slots], ids)
    return np.bincount(slots.flatten(), minlength=layout.size).reshape(layout.shape)


def skewed(rng, experts, shape):
    return rng.choice(experts, shape, p=rng.dirichlet(np.ones(experts)))


def peak(rows, wake_cost=0):
    return (rows + wake_cost * (rows > 0)).sum(-1).max()


@pytest.mark.parametrize(("experts", "ranks", "slots"), [(8, 8, 2), (64, 16, 5), (32, 8, 7), (40, 48, 1)])
def test_level_gets_most_of_the_exact_splits_gain(experts, ranks, slots):
    rng, peaks = np.random.default_rng(0), []
    for seed in range(8):
        layout, ids = random_layout((1, ranks, slots), experts, seed)[0], skewed(rng, experts, (300, 4))
        exact = eplb.split(np.bincount(ids.ravel(), minlength=experts)[None], layout[None])
        peaks.append([peak(routed(layout, ids, dispatch="static")), peak(routed(layout, ids)), peak(exact)])
    static, level, exact = np.sum(peaks, 0)
    assert exact <= level <= static - 0.8 * (static - exact)


def test_ranks_that_see_all_tokens_get_the_same_integers():
    layout, ids = random_layout((1, 4, 5), 11, 0)[0], torch.from_numpy(skewed(np.random.default_rng(0), 11, (99, 3)))
    made = {"num_experts": 11, "mode": "ag", "dispatch": "level", "wake_cost": 7}
    first, *others = (DynamicDispatcher({"w": torch.zeros(5)}, layout, rank=r, **made).route(ids) for r in range(4))
    assert all(torch.equal(first, other) for other in others)


def test_ranks_that_route_their_own_tokens_level_together_and_best_with_the_whole_load():
    rng, layout = np.random.default_rng(1), start_layout(16, 8, 2)
    ids = skewed(rng, 16, (8, 100, 4))
    load = torch.from_numpy(np.bincount(ids.ravel(), minlength=16))
    static, own, whole = (
        peak(sum(routed(layout, ids[rank], rank, "a2a", **options) for rank in range(8)))
        for options in ({"dispatch": "static"}, {}, {"load": load})
    )
    assert whole <= 1.02 * peak(routed(layout, ids.reshape(-1, 4)))
    assert whole <= own < static


@pytest.mark.parametrize("load", [0, -5, 2**50])
def test_a_wrong_load_costs_balance_but_no_token(load):
    ids = skewed(np.random.default_rng(0), 16, (50, 4))
    assert routed(start_layout(16, 8, 2), ids, 3, "a2a", load=torch.full((16,), load)).sum() == 200


@pytest.mark.parametrize("mode", ["ag", "a2a"])
def test_replicas_sleep_in_a_small_batch(mode):
    rng, layout = np.random.default_rng(0), start_layout(32, 8)
    ids = np.stack([rng.permutation(np.tile(np.arange(32), 2)) for _ in range(8)])[..., None]
    if mode == "ag":
        rows = routed(layout, ids.reshape(-1, 1), wake_cost=300)
    else:
        rows = sum(routed(layout, ids[rank], rank, mode, wake_cost=300) for rank in range(8))
    assert (rows > 0).sum(1).tolist() == [4] * 8


def test_a_replica_wakes_for_a_hot_expert():
    layout, ids = np.array([[0, 1], [2, 0]]), np.repeat([0, 1, 2], [700, 1, 1])[:, None]
    assert peak(routed(layout, ids, wake_cost=300), 300) == 351 + 600
