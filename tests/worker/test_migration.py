"""One rank's way from a plan to a layout, step by step, with a mover that only notes its calls."""

import numpy as np
import pytest

from eplb.core import TransferError
from eplb.worker import Migration
from eplb.worker._migration import MOST_STEPS_STAGED, Readiness, next_moves

START = np.arange(8).reshape(1, 2, 4).repeat(3, 0)
SWAPPED = START[:, ::-1]


class NotingMover:
    expert_bytes = 100

    hosts = (0, 0)

    def __init__(self, capacity, readiness):
        self.capacity, self.calls, self.failing = capacity, [], set()
        self.answers = {"stage": readiness, "is_current": True}

    def __getattr__(self, name):
        def call(*_):
            self.calls.append(name)
            if name in self.failing:
                raise (RuntimeError if name == "reopen" else TransferError)(name)
            return self.answers.get(name)

        return call


def staged(capacity=12, exchanges=False, **limit):
    mover = NotingMover(capacity, Readiness.PACKED if exchanges else Readiness.STAGED)
    migration = Migration(START, 8, 0, mover, lambda: None, reopen=mover.reopen)
    migration.propose(0, SWAPPED, **limit)
    migration.advance()
    return migration, mover


def win(migration, step=1):
    """Returns the readiness that was voted for."""
    commit, readiness = migration.offer(step)
    assert migration.freeze(commit, readiness)
    migration.settle(readiness, step)
    migration.advance()
    return readiness


@pytest.mark.parametrize("base_version", [0, 2])
def test_a_plan_for_an_earlier_or_a_later_version_is_skipped(base_version):
    migration, _ = staged()
    assert migration.live[1:] == (0, 0, 0, 0, 0)
    win(migration)
    assert (migration.live.version, migration.live.plans_committed, migration.live.experts_moved) == (1, 1, 12)
    migration.propose(base_version, START)
    assert not migration.pending_plan


def test_only_the_staged_commit_can_be_frozen_and_only_a_frozen_one_applied():
    migration, mover = staged(exchanges=True)
    commit, readiness = migration.offer(0)
    assert not migration.freeze(commit + 1, readiness) and not migration.freeze(commit - 1, readiness)
    assert not migration.freeze(commit, Readiness.STAGED)
    with pytest.raises(AssertionError):
        migration.settle(Readiness.STAGED, 1)
    assert mover.calls == ["stage"]


def test_a_frozen_commit_is_not_replaced_by_a_new_plan():
    migration, mover = staged()
    assert migration.freeze(*migration.offer(0))
    migration.propose(0, (START + 1) % 8)
    migration.advance()
    migration.settle(Readiness.STAGED, 1)
    assert mover.calls == ["stage", "apply"] and np.array_equal(migration.live.layout, SWAPPED)


def test_exchanges_that_work_need_no_new_links():
    migration, mover = staged(4, exchanges=True)
    assert [win(migration) for _ in range(6)] == [Readiness.PACKED, Readiness.STAGED] * 3
    assert mover.calls == ["stage", "exchange", "receive", "apply"] * 3


def test_the_ranks_look_again_for_each_plan_until_that_works():
    migration, mover = staged(exchanges=True)
    migration.unstage()
    migration.must_reopen, mover.failing = True, {"reopen"}
    migration.advance()
    assert win(migration) is Readiness.REOPEN and not migration.pending_plan
    assert "dropped: reopen" in migration.health.last_error
    mover.failing = set()
    migration.propose(0, SWAPPED)
    migration.advance()
    assert [win(migration) for _ in range(3)] == [Readiness.REOPEN, Readiness.PACKED, Readiness.STAGED]


def test_a_commit_that_a_write_has_overtaken_is_staged_again():
    migration, mover = staged(exchanges=True)
    win(migration)
    mover.answers["is_current"] = False
    check = migration.ask_for_check()
    migration.advance()
    assert check.passed is False and migration.offer(1)[1] is Readiness.PACKED


def test_a_pause_waits_for_an_exchange_that_has_begun():
    migration, mover = staged(exchanges=True)
    assert migration.freeze(*migration.offer(0))
    migration.settle(Readiness.PACKED, 1)
    migration.unstage()
    assert mover.calls == ["stage", "exchange", "receive"] and not migration.staged


def test_a_copy_that_fails_half_way_is_remembered():
    migration, mover = staged()
    mover.failing = {"apply"}
    with pytest.raises(TransferError):
        win(migration)
    assert not migration.health.may_serve and migration.live.version == 0


@pytest.mark.parametrize("exchanges", [False, True])
def test_a_tight_limit_moves_one_expert_and_rests_for_its_bytes(exchanges):
    migration, _ = staged(exchanges=exchanges, max_bytes_per_step=25)
    while not migration.live.version:
        win(migration, step=0)
    assert migration.live.experts_moved == 1
    assert not migration.offer(3)[0] and migration.offer(4)[0]


def test_a_plan_is_dropped_after_exactly_its_patience():
    migration, _ = staged()
    for _ in range(MOST_STEPS_STAGED):
        migration.advance()
        assert migration.offer(0)[0]
        migration.note_waiting()
    with pytest.raises(TransferError, match="never had it ready"):
        migration.advance()


@pytest.mark.parametrize(("capacity", "layers"), [(4, [0]), (7, [0]), (8, [0, 1]), (12, [0, 1, 2])])
def test_a_commit_takes_as_many_whole_layers_as_fit(capacity, layers):
    assert [move.layer for move in next_moves(START, SWAPPED, capacity, [0, 0])] == np.repeat(layers, 8).tolist()
