"""The engine's handle on a running balancer."""

import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eplb.core import InvalidArgumentError, TransferError, check_choice
from eplb.wire import PHASES, TaskPayload, TaskType, plan_id
from eplb.worker._daemon import WAKE, DaemonThread
from eplb.worker._lifecycle import Lifecycle, State
from eplb.worker._link import Link
from eplb.worker._slots import Slots
from eplb.worker.agree import Vote
from eplb.worker.record import Reporter

log = logging.getLogger("eplb.worker")


class Balancer:
    """Made by `attach`. Every rank calls `step()` after each forward pass."""

    def __init__(
        self,
        *,
        slots: Slots,
        layout: np.ndarray,
        reporter: Reporter,
        inbox: "queue.SimpleQueue[object]",
        link: Link | None,
        vote_every: int,
    ) -> None:
        self._slots, self._membership, self._staging = slots, slots.membership, slots.staging
        self._windows, self._link = reporter.windows, link
        self.inbox = inbox
        self.lifecycle = Lifecycle(self)
        self._migration = slots.new_migration(layout, lambda: inbox.put(WAKE))
        self.daemon = DaemonThread(self._migration, reporter, self._membership.rank, link)
        self._vote = Vote(self._migration, self._membership.reduce_min, vote_every, self.daemon.give_up)
        self.thread = threading.Thread(target=self._run_daemon, name="eplb-daemon", daemon=True)
        self.thread.start()

    def _run_daemon(self) -> None:
        self.daemon.run(self.inbox)
        # After a failure the link stays, so that every scheduler to come learns the reason.
        if not self.daemon.failed:
            self._let_go()

    def _let_go(self) -> None:
        if self._link:
            self._link.close()
        with self.daemon.gate:
            self._staging.release()
            self.lifecycle.close()

    def step(self, count: bool = True, phase: str | None = None) -> None:
        """End a step: every rank calls it equally often, idle or not, and outside any captured or compiled graph.

        Experts switch here and nowhere else. With `count=False` the step's tokens are forgotten, as warm-up and
        dummy passes should be. `phase` is "prefill" or "decode" where the engine knows it.
        """
        if not self.lifecycle.takes_steps:
            return
        if phase is not None:
            check_choice("phase", phase, PHASES)
        # First, since an engine may count by slot, and a commit gives the slots other experts.
        window = None if self.daemon.stop_reason else self._windows.end_step(count, phase)
        # Also after a stop: the other ranks wait for this rank's ballots, and count on a commit that it voted for.
        self._vote.step()
        if window is not None:
            self.inbox.put(TaskPayload(TaskType.PROFILE, data={"window": window, "live": self._migration.live}))

    def status(self) -> dict[str, Any]:
        """This rank's view, as plain data. Safe on any thread."""
        live, link = self._migration.live, self._link
        return {
            "rank": self._membership.rank,
            "state": "stopped" if self.daemon.stop_reason else "paused" if self.lifecycle.paused else "running",
            "connected": bool(link and link.connected),
            "steps": self._vote.steps,
            "version": live.version,
            "layout_id": plan_id(0, live.layout),
            "plan_pending": bool(self._migration.pending_plan),
            "plans_committed": live.plans_committed,
            "experts_moved": live.experts_moved,
            "bytes_moved": self._staging.bytes_moved,
            "staging_bytes": self._staging.pool_bytes,
            "last_error": self.daemon.last_error or (link.last_error if link else ""),
        }

    def pause(self, weights_change: bool = True) -> None:
        """Keep the balancer off the device until `resume()`: for a weight reload, a sleep or a graph capture.

        Every rank pauses at the same step. Nothing moves and nothing is counted meanwhile.
        """
        if self.lifecycle.paused:
            raise InvalidArgumentError("the balancer is already paused; pauses do not nest.")
        self._vote.cancel()
        timeout = self._membership.timeout
        deadline = time.monotonic() + timeout
        # A sleep would wipe a window that is still to be reported.
        while self._windows.awaits_download and not self.daemon.stop_reason and time.monotonic() < deadline:
            time.sleep(0.001)
        if not self.daemon.gate.acquire(timeout=timeout):
            raise TransferError(f"a transfer did not end within {timeout:g} s, so the balancer cannot pause.")
        self.lifecycle.pause(weights_change)
        try:
            try:
                self._migration.unstage()
            except TransferError as error:
                self.daemon.give_up(str(error))
            if not self._vote.failed:
                self._membership.check_same({"the step at which they pause": self._vote.steps})
        except BaseException:
            self._leave_pause()
            raise

    def resume(self, layout: ArrayLike | None = None) -> None:
        """End a pause: write the tables again, and take up the slots' contents if the weights may have changed.

        `layout` `[layers, ranks, slots]` is what the slots now hold, if a reload did not follow the live layout.
        """
        if not self.lifecycle.paused:
            raise InvalidArgumentError("the balancer is not paused. Call pause() first.")
        # Refused while still paused, since the old tables may not fit the slots.
        held = None if layout is None else self._slots.check_layout(layout)
        try:
            self._take_up(held)
        finally:
            self._leave_pause()

    @contextmanager
    def paused(self, weights_change: bool = True) -> Iterator[None]:
        """`pause()` and `resume()` around a block. If the block raises, this rank stops balancing."""
        self.pause(weights_change)
        try:
            yield
        except BaseException as error:
            self.daemon.give_up("the block inside paused() raised an error, so its slots may be half reloaded")
            if isinstance(error, Exception):  # the other ranks wait to meet this one; Ctrl-C must not wait
                self.resume()
            else:
                self._leave_pause()
            raise
        self.resume()

    def _leave_pause(self) -> None:
        self.lifecycle.resume()
        self.daemon.gate.release()
        self.inbox.put(WAKE)

    def _take_up(self, held: np.ndarray | None) -> None:
        if held is not None:
            self._migration.adopt(held)
        layout = self._migration.live.layout
        # A sleep may have dropped the contents of every buffer.
        self._slots.write_tables(layout)
        self._windows.forget()
        if self._vote.failed:
            return
        mine = [self.lifecycle.state is State.RELOADING or held is not None, bool(self.daemon.stop_reason)]
        try:
            answers = self._membership.gather([*mine, plan_id(0, layout)])
        except TransferError as error:
            return self.daemon.give_up(f"it could not take up the reloaded weights: {error}")
        reloaded, stopped, digests = zip(*answers, strict=True)
        if len(set(digests)) > 1:
            self.daemon.give_up("the ranks resumed with different layouts")
            raise InvalidArgumentError("the ranks resumed with different layouts. Give all of them the same one.")
        if any(reloaded) and not any(stopped):
            self._slots.match_replicas(layout)
        try:
            # A rank that has stopped blocks every commit, and may have let go of its store.
            self._staging.refresh(layout, any(reloaded) and not any(stopped))
        except Exception as error:
            self.daemon.give_up(f"it could not take up the reloaded weights: {error}")

    def close(self) -> None:
        """Stop the threads and free the store and the pool. The model goes on serving its live layout.

        A rank that closes before the others must go on calling `step()` for as long as they do.
        """
        if self.lifecycle.paused:
            raise InvalidArgumentError("the balancer cannot be closed while it is paused. Resume it first.")
        self._migration.stop()
        self.inbox.put(TaskPayload(TaskType.PROFILE))  # so that the scheduler's totals are final
        self.inbox.put(None)
        self.thread.join(self._membership.timeout)
        if self.thread.is_alive():
            log.error("rank %d: its daemon thread did not stop in time", self._membership.rank)
        elif not self.lifecycle.closed:
            self._let_go()

    def __enter__(self) -> "Balancer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
