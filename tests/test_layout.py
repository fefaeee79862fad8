import numpy as np
import pytest

import eplb
from eplb.core._layout import check_layout, interleaved_layout, keep_slots, slots_per_rank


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
