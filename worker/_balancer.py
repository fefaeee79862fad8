"""The engine's handle on a running balancer."""

import logging
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from eplb.core import EplbError, InvalidArgumentError, LayoutError, TransferError, check_choice
from eplb.wire import PHASES, TaskPayload, TaskType, plan_id
from eplb.worker._daemon import WAKE, DaemonThread
from eplb.worker._lifecycle import Lifecycle, State
from eplb.worker._regroup import regroup
from eplb.worker._reload import rearrange, take_up_weights
from eplb.worker._settings import AttachOptions
from eplb.worker._slots import Slots
from eplb.worker._term import Term
from eplb.worker.agree import Live
from eplb.worker.record import Identity

log = logging.getLogger("eplb.worker")


class Balancer:
    """Made by `attach`. Every rank calls `step()` after each forward pass."""

    def __init__(self, slots: Slots, settings: AttachOptions, live: Live, identity: Identity) -> None:
        self._slots, self._settings, self._staging = slots, settings, slots.staging
        self._ranks_per_node = slots.membership.size // identity.nodes if identity.nodes > 1 else 0
        self.inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.lifecycle = Lifecycle(self)
        self._term = term = Term(slots, settings, live, identity, self.inbox, self._complain)
        self.daemon = DaemonThread(term.migration, term.reporter, term.link, term.voter.refresh)
        self.thread = threading.Thread(target=self._run_daemon, name="eplb-daemon", daemon=True)
        self.thread.start()

    def _complain(self, problem: str) -> None:
        self.daemon.complain(problem)

    def _run_daemon(self) -> None:
        self._slots.device.ignore_captures()
        self.daemon.run(self.inbox)
        # After a failure the link stays, so that every scheduler to come learns the reason.
        if not self.daemon.failed:
            self._let_go()

    def _let_go(self) -> None:
        with self.daemon.gate:
            self._term.close()
            self._staging.release()
            self.lifecycle.close()

    def step(self, count: bool = True, phase: str | None = None) -> None:
        """End a step: every rank calls it after each pass, idle or not, and outside any captured or compiled graph.

        Experts switch here and nowhere else. With `count=False` the step's tokens are forgotten, as warm-up and
        dummy passes should be. `phase` is "prefill" or "decode" where the engine knows it. If it raises LayoutError,
        the next pass must not run.
        """
        slots, term = self._slots, self._term
        if slots.doubt:
            raise LayoutError(
                f"rank {term.identity.rank} must not serve: {slots.doubt}. On all ranks, regroup, or reload the "
                "slots in a pause and give resume() their layout."
            )
        if self.lifecycle.state is State.RUNNING:
            if slots.device.is_capturing:
                raise InvalidArgumentError(
                    "step() was called during a graph capture, which would record it. Capture inside "
                    "`with balancer.paused(weights_change=False):`, and step outside the graph."
                )
            if phase is not None:
                check_choice("phase", phase, PHASES)
            term.count(count, phase, recording=not self.daemon.stop_reason)
        elif self.lifecycle.closed:
            return
        try:
            term.vote()
        except BaseException as error:
            if term.voter.in_doubt:
                slots.doubt = f"the others may have switched layout without it ({error!r})"
                slots.unknown |= not term.migration.intact
                self._show_hindrance()
            raise

    def _show_hindrance(self) -> None:
        hindrance = self._slots.doubt or self._slots.stale
        if hindrance != self.daemon.hindrance:
            self.daemon.hindrance = self.daemon.last_error = hindrance
        if self._slots.doubt or self.daemon.failed:
            self.daemon.report_standing()
        self._term.voter.set_available(not hindrance)

    def status(self) -> dict[str, Any]:
        """This rank's view, as plain data. Safe on any thread."""
        term, stopped = self._term, self.daemon.stop_reason or self._slots.doubt
        live, link = term.migration.live, term.link
        return {
            "rank": term.identity.rank,
            "state": "stopped" if stopped else "paused" if self.lifecycle.paused else "running",
            "connected": bool(link and link.connected),
            "steps": term.steps,
            "version": live.version,
            "layout_id": plan_id(0, live.layout),
            "plan_pending": bool(term.migration.pending_plan),
            "plans_committed": live.plans_committed,
            "experts_moved": live.experts_moved,
            "bytes_moved": self._staging.bytes_moved,
            "staging_bytes": self._staging.pool_bytes,
            "last_error": self.daemon.last_error or (link.last_error if link else ""),
        }

    def pause(self, weights_change: bool = True) -> None:
        """Keep the balancer off the device until `resume()`: for a weight reload, a sleep or a graph capture.

        It waits for no other rank. While any rank is paused, nothing moves on any.
        """
        if self.lifecycle.paused:
            raise InvalidArgumentError("the balancer is already paused; pauses do not nest.")
        term, timeout = self._term, self._slots.membership.timeout
        term.voter.set_available(False)
        deadline = time.monotonic() + timeout
        # A sleep would wipe a window that is still to be reported.
        while term.windows.awaits_download and self.thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.001)
        if not self.daemon.gate.acquire(timeout=timeout):
            self._show_hindrance()
            raise TransferError(f"a transfer did not end within {timeout:g} s, so the balancer cannot pause.")
        self.lifecycle.pause(weights_change)
        try:
            term.migration.unstage()
        except TransferError as error:
            self.daemon.complain(str(error))
        except BaseException:
            self._leave_pause()
            raise

    def resume(self, layout: ArrayLike | None = None) -> None:
        """End a pause, and write the tables again.

        If the weights may have changed, all ranks call it between the same two passes, and it raises if they do not.
        `layout` `[layers, ranks, slots]` is what the slots now hold, if a reload did not follow the live layout.
        """
        self._need_pause()
        slots, term, live = self._slots, self._term, self._term.migration.live
        # Refused while still paused, since the old tables may not fit the slots.
        held = live.layout if layout is None else slots.check_layout(layout)
        jointly = layout is not None or self.lifecycle.state is State.RELOADING
        try:
            if layout is not None:
                slots.unknown[:], term.migration.intact = False, True
            if not np.array_equal(held, live.layout):
                slots.doubt = "it resumed with another layout, which the other ranks did not confirm"
                term.migration.adopt(held, live.version + 1)
            # A sleep may have dropped the contents of every buffer.
            doubt, slots.doubt = slots.doubt, "its tables could not be written after a pause"
            slots.write_tables(held)
            slots.doubt = doubt
            term.windows.forget()
            self._staging.refresh(held, False)
            if jointly:
                take_up_weights(slots, term, bool(self.daemon.stop_reason))
        finally:
            self._leave_pause()

    @contextmanager
    def paused(self, weights_change: bool = True) -> Iterator[None]:
        """`pause()` and `resume()` around a block. If the block raises, this rank stops balancing."""
        self.pause(weights_change)
        try:
            yield
        except BaseException as error:
            self._slots.stale = "the block inside paused() raised an error, so its slots may be half reloaded"
            self.daemon.give_up(self._slots.stale)
            if isinstance(error, Exception):  # the other ranks wait to meet this one; Ctrl-C must not wait
                with suppress(EplbError):
                    self.resume()
            else:
                self._leave_pause()
            raise
        self.resume()

    def _need_pause(self) -> None:
        if not self.lifecycle.paused:
            raise InvalidArgumentError("the balancer is not paused. Call pause() first.")

    def _leave_pause(self) -> None:
        self.lifecycle.resume()
        self.daemon.gate.release()
        self._show_hindrance()
        self.inbox.put(WAKE)

    def rearrange(self, layout: ArrayLike) -> None:
        """For eplb's plug-ins. In a pause, on all ranks: move to exactly `layout`, as a loader may need."""
        self._need_pause()
        rearrange(self._slots, self._term, layout, closed=bool(self.daemon.stop_reason) and not self.daemon.failed)

    def regroup(self, group: Any) -> None:
        """Go on as a rank of `group`, after ranks died, left or joined. Ranks that join call `attach` meanwhile.

        If it raises, no pass may run until a later call succeeds.
        """
        if self.lifecycle.state is not State.RUNNING:
            raise InvalidArgumentError("a paused or closed balancer cannot regroup. Resume it, or attach again.")
        slots, old, membership = self._slots, self._term, self._slots.membership
        self.pause(weights_change=False)
        try:
            live, identity = regroup(slots, self._settings, old, group, self._ranks_per_node)
            old.close()
            self._term = term = Term(slots, self._settings, live, identity, self.inbox, self._complain)
            uploads = term.link or self.daemon.upload_queue
            self.daemon.work_for(term.migration, term.reporter, uploads, term.voter.refresh)
            if self.daemon.stop_reason:
                term.migration.stop()
            slots.doubt, slots.stale, slots.unknown[:] = "", "", False
        except BaseException:
            slots.membership = membership
            raise
        finally:
            self._leave_pause()

    def close(self) -> None:
        """Stop the threads and free the store and the pool. The model goes on serving its live layout."""
        if self.lifecycle.paused:
            raise InvalidArgumentError("the balancer cannot be closed while it is paused. Resume it first.")
        self._term.migration.stop()
        self._term.voter.set_available(False)
        # So that the scheduler's totals are final. Taken here, since it must follow this thread's stream.
        self.inbox.put(TaskPayload(TaskType.PROFILE, data={"so_far": self._term.windows.so_far()}))
        self.inbox.put(None)
        self.thread.join(self._slots.membership.timeout)
        if self.thread.is_alive():
            log.error("rank %d: its daemon thread did not stop in time", self._term.identity.rank)
        elif not self.lifecycle.closed:
            self._let_go()

    def __enter__(self) -> "Balancer":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
