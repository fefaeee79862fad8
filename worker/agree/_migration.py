"""One rank's way from a plan to a committed layout. No torch and no I/O.

The daemon thread calls `propose` and `advance`; the forward thread calls `freeze`, then `settle` or `thaw`.
Whoever holds the pool's lock owns the staged commit, and neither thread ever waits for it.
"""

import enum
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from eplb.core import EplbError, InvalidArgumentError, TransferError
from eplb.wire import plan_id
from eplb.worker.agree._commits import Move, check_target, next_moves

log = logging.getLogger("eplb.worker")

# Steps that this rank waits with a staged commit before it gives the plan up.
PATIENCE = 2000


class Readiness(enum.IntEnum):
    EMPTY = 0
    UNLINKED = 1  # an exchange failed, so the ranks must connect again before the next
    PACKED = 2  # what other ranks need is ready to send
    STAGED = 3  # what this rank needs is in the pool
    RECEIVING = 4  # between the last two; never offered


class Live(NamedTuple):
    """Replaced whole at a commit, so that the daemon thread never sees half of one."""

    layout: np.ndarray
    version: int = 0
    last_plan: int = 0
    plans_committed: int = 0
    experts_moved: int = 0


class _Target(NamedTuple):
    id: int
    layout: np.ndarray
    experts_per_step: float


@dataclass(frozen=True)
class Commit:
    id: int
    plan: int
    before: np.ndarray
    layout: np.ndarray
    moves: list[Move]
    arriving: list[Move]  # on this rank, in the order of the pool's rows
    completes_plan: bool


class Mover(Protocol):
    capacity: int
    expert_bytes: int
    hosts: Sequence[int] | None  # of each rank, when experts come from other ranks

    def stage(self, commit: Commit) -> None:
        """Daemon thread: fill the pool from the store, or pack what other ranks need."""

    def exchange(self, commit: Commit) -> None:
        """Forward thread, at the same step on all ranks: start the sends and receives."""

    def receive(self, commit: Commit) -> None:
        """Daemon thread: wait for the exchange."""

    def apply(self, commit: Commit) -> None:
        """Forward thread: copy from the pool into the slots and tables."""


class Migration:
    def __init__(
        self,
        layout: np.ndarray,
        experts: int,
        rank: int,
        mover: Mover,
        wake: Callable[[], None],
        widths: Sequence[int] | None = None,
        reconnect: Callable[[np.ndarray], None] = lambda layout: None,
    ) -> None:
        """`wake` asks the daemon thread to call `advance`. With `widths`, each layer's slots, slots may be empty.

        `reconnect` makes the links for the exchange anew; all ranks call it at one step.
        """
        self.live, self._widths = Live(layout), widths
        self._experts, self._rank, self._mover, self._wake = experts, rank, mover, wake
        self._pool_lock = threading.Lock()
        self._target: _Target | None = None
        self._commit: Commit | None = None
        self._readiness = Readiness.EMPTY
        self._frozen = False
        self._waited = 0.0
        self._last_commit = (0, 0)  # its step, and the experts that it brought to this rank
        self._reconnect, self.unlinked = reconnect, False
        self._stopped = False
        self.intact = True  # false if a commit's copy failed half way

    @property
    def staged(self) -> bool:
        return self._commit is not None

    @property
    def pending_plan(self) -> int:
        return self.pending_since(self.live)

    def pending_since(self, live: Live) -> int:
        target = self._target
        return 0 if target is None or target.id == live.last_plan or self._stopped else target.id

    def propose(self, base_version: int, layout: np.ndarray, max_bytes_per_step: float = 0) -> None:
        """Move towards `layout` from now on, unless it is a repeat or was planned from an older version."""
        live = self.live
        if base_version != live.version and np.shape(layout) != live.layout.shape:
            return  # from before a regroup
        layout = check_target(layout, self._experts, live.layout.shape, self._widths)
        if not max_bytes_per_step >= 0:
            raise InvalidArgumentError(f"the plan's max_bytes_per_step is {max_bytes_per_step}.")
        proposed = plan_id(base_version, layout)
        if proposed in (self.pending_plan, live.last_plan):
            log.debug("rank %d skips a repeated plan", self._rank)
        elif base_version != live.version:
            log.info("rank %d skips a plan for version %s at version %d", self._rank, base_version, live.version)
        else:
            self._waited = 0
            self._target = _Target(proposed, layout, max_bytes_per_step / self._mover.expert_bytes or np.inf)

    def advance(self) -> None:
        """Do the next piece of staging. After an error the plan is dropped and the live layout stays."""
        # Taken only for real work, since a meeting that finds the lock held is lost. A thaw wakes this thread again.
        if not self._has_work() or not self._pool_lock.acquire(blocking=False):
            return
        try:
            self._advance()
        except BaseException:
            self._target, self._commit, self._readiness = None, None, Readiness.EMPTY
            raise
        finally:
            self._pool_lock.release()

    def _has_work(self) -> bool:
        if (commit := self._commit) is None:
            return bool(self.pending_plan)
        return self._readiness is Readiness.RECEIVING or commit.plan != self.pending_plan or self._waited >= PATIENCE

    def _receive(self, commit: Commit) -> None:
        self.unlinked = True  # and stays so after an error: a wait that timed out has broken the group
        self._mover.receive(commit)
        self.unlinked = False

    def _advance(self) -> None:
        if self._commit and self._readiness is Readiness.RECEIVING:
            self._receive(self._commit)
            self._readiness = Readiness.STAGED
        if self._commit and self._commit.plan != self.pending_plan:
            self._commit, self._readiness = None, Readiness.EMPTY
        if self._commit and self._waited >= PATIENCE:
            raise TransferError(f"a plan was dropped after {PATIENCE} steps: another rank never had it ready.")
        if self._commit is None and self._target and self.pending_plan:
            commit = self._next_commit(self._target)
            if commit.moves:
                self._mover.stage(commit)
                packed = Readiness.UNLINKED if self.unlinked else Readiness.PACKED
                self._readiness, self._commit = packed if self._mover.hosts else Readiness.STAGED, commit
            else:
                self._target = None

    def _next_commit(self, target: _Target) -> Commit:
        mover, live = self._mover, self.live
        capacity = int(min(mover.capacity, max(target.experts_per_step, 2 if mover.hosts else 1)))
        moves = next_moves(live.layout, target.layout, capacity, mover.hosts)
        layout = live.layout.copy()
        for move in moves:
            layout[move.layer, move.rank, move.slot] = move.expert
        arriving = [move for move in moves if move.rank == self._rank and move.expert >= 0]
        return Commit(
            id=plan_id(live.version + target.id, layout),
            plan=target.id,
            before=live.layout,
            layout=layout,
            moves=moves,
            arriving=arriving,
            completes_plan=np.array_equal(np.sort(layout), np.sort(target.layout)),
        )

    def offer(self, step: int) -> tuple[int, Readiness]:
        """The id and readiness of the commit that this rank could vote for after `step`, or 0. Safe on any thread."""
        commit, target = self._commit, self._target
        if commit is None or target is None or self._is_resting(step, target) or self._has_work():
            return 0, Readiness.EMPTY
        return commit.id, self._readiness

    def _is_resting(self, step: int, target: _Target) -> bool:
        """By the limit of the plan at hand, so that an earlier plan's limit ends with that plan."""
        last_step, experts = self._last_commit
        return step - last_step < experts / target.experts_per_step

    def note_waiting(self) -> None:
        """A step has passed with a commit staged."""
        target = self._target
        # Under a limit on the bytes per step, the ranks are meant to rest between commits.
        self._waited += 1 if target is None else min(1, target.experts_per_step / self._mover.capacity)
        if self._waited >= PATIENCE:
            self._wake()

    def freeze(self, commit_id: int, readiness: int) -> bool:
        """Hold on to the staged commit until `settle` or `thaw`, if it is this one and at least so ready."""
        if not self._pool_lock.acquire(blocking=False):
            return False
        self._frozen = True
        commit = self._commit
        if commit and commit.id == commit_id and self._readiness >= readiness and not self._has_work():
            return True
        self.thaw()
        return False

    def thaw(self) -> None:
        if self._frozen:
            self._frozen = False
            self._pool_lock.release()
            self._wake()

    def settle(self, agreed: Readiness, step: int) -> None:
        """Act on a vote that was won: `agreed` is the readiness that every rank has with the frozen commit."""
        commit, self._waited = self._commit, 0
        assert self._frozen and commit is not None
        try:
            if agreed is Readiness.STAGED:
                self.intact = False
                self._mover.apply(commit)
                self.intact = True
                self._record(commit)
                self._commit, self._last_commit = None, (step, len(commit.arriving))
            elif agreed is Readiness.PACKED:
                self._readiness = Readiness.RECEIVING
                self._mover.exchange(commit)
            else:
                self._commit, self.unlinked = None, True
                try:
                    self._reconnect(self.live.layout)
                    self.unlinked = False
                except (EplbError, RuntimeError) as error:  # no slot has changed, so serving goes on
                    log.warning("rank %d could not connect to the others again: %s", self._rank, error)
        finally:
            self.thaw()

    def _record(self, commit: Commit) -> None:
        live = self.live
        self.live = Live(
            commit.layout,
            live.version + 1,
            commit.plan if commit.completes_plan else live.last_plan,
            live.plans_committed + commit.completes_plan,
            live.experts_moved + len(commit.arriving),
        )

    def unstage(self) -> None:
        """Forget what is staged; the plan is staged afresh later. Both threads must be at rest."""
        commit, readiness = self._commit, self._readiness
        self._commit, self._readiness = None, Readiness.EMPTY
        if commit and readiness is Readiness.RECEIVING:
            self._receive(commit)

    def adopt(self, layout: np.ndarray, version: int) -> None:
        """The slots were filled anew, with `layout`. Both threads must be at rest."""
        if version != self.live.version or not np.array_equal(layout, self.live.layout):
            self.live, self._target = self.live._replace(layout=layout, version=version), None

    def forget_limited_plan(self) -> None:
        """Daemon thread, when the scheduler may be a new one: a mistyped limit must not outlive its scheduler."""
        if self._target and self._target.experts_per_step != np.inf:
            self._target = None

    def stop(self) -> None:
        """Offer nothing from now on. A frozen commit is still honoured, since the other ranks count on it."""
        self._stopped = True
