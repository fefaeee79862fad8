import numpy as np
from hypothesis import given, settings, strategies as st
from thread_ranks import random_layout, same_sets

from eplb.core._layout import arrivals, check_layout
from eplb.worker._migration import check_target, next_moves


@settings(max_examples=150)
@given(st.integers(2, 6), st.integers(6, 20), st.integers(0, 2), st.integers(1, 6), st.booleans(), st.integers(0, 999))
def test_every_commit_is_valid_and_bounded_and_nothing_moves_twice(ranks, experts, spare, capacity, peers, seed):
    shape = (2, ranks, -(-experts // ranks) + spare)
    live, target = random_layout(shape, experts, seed), random_layout(shape, experts, seed + 1)
    hosts, capacity = ([rank // 2 for rank in range(ranks)], capacity + 1) if peers else (None, capacity)
    needed, made = arrivals(live, target).sum(), 0
    while moves := next_moves(live, target, capacity, hosts):
        assert np.bincount([move.rank for move in moves]).max() <= capacity
        if peers:
            assert np.bincount([move.sender for move in moves]).max() <= capacity
            assert all(move.expert in live[move.layer, move.sender] for move in moves)
        for move in moves:
            live[move.layer, move.rank, move.slot] = move.expert
        check_layout(live, experts)
        made += len(moves)
    assert same_sets(live, target)
    assert made == needed


def with_empty_slots(layout, rng):
    """Empty some slots whose expert has another copy, and pad each rank as a narrow layer is."""
    for layer, rank, slot in rng.permutation(np.argwhere(layout >= 0)):
        if rng.random() < 0.7 and np.count_nonzero(layout[layer] == layout[layer, rank, slot]) > 1:
            layout[layer, rank, slot] = -1
    return np.pad(layout, ((0, 0), (0, 0), (0, 1)), constant_values=-1)


@settings(max_examples=60)
@given(st.integers(2, 4), st.integers(6, 12), st.integers(1, 3), st.booleans(), st.integers(0, 999))
def test_a_drain_and_its_undoing_go_by_valid_commits_that_never_touch_padding(ranks, experts, capacity, peers, seed):
    rng, slots = np.random.default_rng(seed), -(-experts // ranks) + 1
    full = with_empty_slots(random_layout((2, ranks + 1, slots), experts, seed), rng)
    drained = with_empty_slots(random_layout((2, ranks, slots), experts, seed + 1), rng)
    drained = np.insert(drained, seed % ranks, -1, axis=1)
    hosts, capacity = ([0] * (ranks + 1), capacity + 1) if peers else (None, capacity)
    live = full.copy()
    for target in (drained, full):
        needed = arrivals(live, target).sum()
        while moves := next_moves(live, target, capacity, hosts):
            copies = [move for move in moves if move.expert >= 0]
            assert np.bincount([move.rank for move in copies], minlength=1).max() <= capacity
            assert all(move.expert in live[move.layer, move.sender] for move in copies if peers)
            for move in moves:
                live[move.layer, move.rank, move.slot] = move.expert
            check_target(live, experts, full.shape, [slots, slots])
            needed -= len(copies)
        assert same_sets(live, target)
        assert needed == 0


def test_a_sender_on_the_same_host_is_preferred():
    live = np.array([[[0, 1], [2, 3], [0, 4], [5, 1]]])
    target = np.array([[[0, 1], [2, 3], [0, 4], [5, 0]]])
    assert [move.sender for move in next_moves(live, target, 2, hosts=[0, 0, 2, 2])] == [2]
    assert [move.sender for move in next_moves(live, target, 2, hosts=[0, 1, 1, 0])] == [0]
