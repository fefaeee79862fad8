"""One rank's way from a plan to a committed layout. No torch and no I/O.

The daemon thread calls `propose` and `advance`; the forward thread calls `freeze` and `settle`. Whoever holds the
pool's lock owns the staged commit, and neither thread ever waits for it.
"""

import enum
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from eplb.core import InvalidArgumentError, TransferError
from eplb.wire import plan_id
from eplb.worker.agree._commits import Move, check_target, next_moves

log = logging.getLogger("eplb.worker")

# Votes lost in a row, with this rank ready, before it gives a plan up.
PATIENCE = 2000


class Readiness(enum.IntEnum):
    EMPTY = 0
    PACKED = 1  # what other ranks need is ready to send
    STAGED = 2  # what this rank needs is in the pool
    RECEIVING = 3  # between the two; never voted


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
    rest_steps: int  # before the next commit, to keep within the bytes per step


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
    ) -> None:
        """`wake` asks the daemon thread to call `advance`. With `widths`, each layer's slots, slots may be empty."""
        self.live, self._widths = Live(layout), widths
        self._experts, self._rank, self._mover, self._wake = experts, rank, mover, wake
        self._pool_lock = threading.Lock()
        self._target: _Target | None = None
        self._commit: Commit | None = None
        self._readiness = Readiness.EMPTY
        self._frozen = False
        self._lost_votes = 0
        self._rest_until = 0
        self._stopped = False

    @property
    def pending_plan(self) -> int:
        return self.pending_since(self.live)

    def pending_since(self, live: Live) -> int:
        target = self._target
        return 0 if target is None or target.id == live.last_plan or self._stopped else target.id

    def propose(self, base_version: int, layout: np.ndarray, max_bytes_per_step: float = 0) -> None:
        """Move towards `layout` from now on, unless it is a repeat or was planned from an older version."""
        live = self.live
        layout = check_target(layout, self._experts, live.layout.shape, self._widths)
        if not max_bytes_per_step >= 0:
            raise InvalidArgumentError(f"the plan's max_bytes_per_step is {max_bytes_per_step}.")
        proposed = plan_id(base_version, layout)
        if proposed in (self.pending_plan, live.last_plan):
            log.debug("rank %d skips a repeated plan", self._rank)
        elif base_version != live.version:
            log.info("rank %d skips a plan for version %s at version %d", self._rank, base_version, live.version)
        else:
            self._lost_votes = 0
            self._target = _Target(proposed, layout, max_bytes_per_step / self._mover.expert_bytes or np.inf)

    def advance(self) -> None:
        """Do the next piece of staging. After an error the plan is dropped and the live layout stays."""
        if not self._pool_lock.acquire(blocking=False):
            return  # frozen; the verdict wakes this thread again
        try:
            self._advance()
        except BaseException:
            self._target, self._commit, self._readiness = None, None, Readiness.EMPTY
            raise
        finally:
            self._pool_lock.release()

    def _advance(self) -> None:
        if self._commit and self._readiness is Readiness.RECEIVING:
            self._mover.receive(self._commit)
            self._readiness = Readiness.STAGED
        if self._commit and self._commit.plan != self.pending_plan:
            self._commit, self._readiness = None, Readiness.EMPTY
        if self._commit and self._lost_votes >= PATIENCE:
            raise TransferError(f"a plan was dropped after {PATIENCE} votes: another rank never had it ready.")
        if self._commit is None and self._target and self.pending_plan:
            commit = self._next_commit(self._target)
            if commit.moves:
                self._mover.stage(commit)
                self._commit, self._readiness = commit, Readiness.PACKED if self._mover.hosts else Readiness.STAGED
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
            rest_steps=int(np.ceil(len(arriving) / target.experts_per_step)),
        )

    def freeze(self, step: int) -> tuple[int, Readiness]:
        """The id and readiness to vote with. A non-zero id stays as it is until `settle`."""
        if (
            self._commit is None
            or self._stopped
            or step < self._rest_until
            or not self._pool_lock.acquire(blocking=False)
        ):
            return 0, Readiness.EMPTY
        commit = self._commit
        # Otherwise the daemon thread has work to do, and a ballot at every step would keep it from the pool.
        wanted = commit and commit.plan == self.pending_plan and self._lost_votes < PATIENCE
        if commit and wanted and self._readiness is not Readiness.RECEIVING:
            self._frozen = True
            return commit.id, self._readiness
        self._pool_lock.release()
        self._wake()
        return 0, Readiness.EMPTY

    def settle(self, agreed: Readiness, step: int) -> None:
        """Act on the verdict: the readiness that every rank has reached with the frozen commit."""
        commit = self._commit
        if not self._frozen or commit is None:
            return
        try:
            self._lost_votes = 0 if agreed else self._lost_votes + 1
            if agreed is Readiness.PACKED:
                self._readiness = Readiness.RECEIVING
                self._mover.exchange(commit)
            elif agreed is Readiness.STAGED:
                self._mover.apply(commit)
                self._record(commit)
                self._commit, self._readiness, self._rest_until = None, Readiness.EMPTY, step + commit.rest_steps
        finally:
            self._frozen = False
            self._pool_lock.release()
            self._wake()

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
            self._mover.receive(commit)

    def adopt(self, layout: np.ndarray) -> None:
        """The engine has filled the slots anew, with `layout`. Both threads must be at rest."""
        if not np.array_equal(layout, self.live.layout):
            self.live, self._target = self.live._replace(layout=layout, version=self.live.version + 1), None

    def stop(self) -> None:
        """Vote 0 from now on. A frozen commit is still honoured, since the other ranks count on it."""
        self._stopped = True
