"""The daemon thread: instructions in, reports out."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eplb.core import EplbError, InvalidArgumentError
from eplb.wire import Fault, Report, TaskPayload, TaskType
from eplb.worker.agree import Migration
from eplb.worker.record import CountBuffer, Reporter

log = logging.getLogger("eplb.worker")

# Carries no instruction; the thread only looks whether there is something to stage.
WAKE = object()


def means_stop(instruction: object) -> bool:
    return instruction is None or (isinstance(instruction, str) and instruction == "exit")


class DaemonThread:
    def __init__(self, migration: Migration, reporter: Reporter, rank: int, upload_queue: Any) -> None:
        """Without an `upload_queue` nothing is sent."""
        self._migration, self._reporter, self._windows, self._rank = migration, reporter, reporter.windows, rank
        self.upload_queue = upload_queue
        # Held while the thread uses the device, so that holding it keeps the thread still.
        self.gate = threading.Lock()
        self.last_error = ""
        self.stop_reason = ""
        self.failed = False
        self._unreported = ""
        self._skipped = 0

    def run(self, instruction_queue: Any) -> None:
        try:
            while not means_stop(instruction := instruction_queue.get()):
                with self.gate:
                    if instruction is not WAKE:
                        self._attempt("an instruction", lambda: self._handle(instruction))
                    self._attempt("staging", self._migration.advance)
        except BaseException as error:
            self.give_up(f"its daemon thread failed: {error!r}")
        else:
            self.give_up("its daemon thread was told to stop", logging.INFO)

    def give_up(self, reason: str, level: int = logging.ERROR) -> None:
        """Serve the live layout from now on, and say so. Safe on any thread."""
        self._migration.stop()
        if self.stop_reason:
            return
        self.stop_reason = reason
        log.log(level, "rank %d keeps its layout and no longer balances: %s", self._rank, reason)
        if level >= logging.ERROR:
            self.failed, self.last_error = True, reason
            self._upload(Fault(self._rank, reason))

    def _attempt(self, what: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            expected = isinstance(error, EplbError)
            self._complain(f"{what} failed: {error if expected else repr(error)}", traceback=not expected)

    def _complain(self, problem: str, traceback: bool = False) -> None:
        log.warning("rank %d: %s", self._rank, problem, exc_info=traceback)
        self.last_error = self._unreported = problem[:500]

    def _handle(self, instruction: object) -> None:
        if isinstance(instruction, TaskPayload) and instruction.task_type in TASK_DISPATCHER:
            TASK_DISPATCHER[instruction.task_type](self, instruction)
        else:
            self._complain(f"skipped an unknown instruction: {instruction!r:.100}")

    def profile(self, instruction: TaskPayload) -> None:
        """Report the window that the forward thread closed or, when asked from outside, the open one so far."""
        window, live = instruction.data.get("window"), instruction.data.get("live")
        if not isinstance(window, CountBuffer) or live is None:
            window, live = self._windows.so_far(), self._migration.live
        report = self._reporter.report(window, live)
        if self.stop_reason:
            return
        if self._windows.skipped > self._skipped:
            self._skipped = self._windows.skipped
            self._complain(f"its daemon thread is slower than the windows; {self._skipped} went unreported so far")
        error, self._unreported = self._unreported, ""
        # A plan that completed after the window closed was still pending then.
        self._upload(replace(report, pending_plan=self._migration.pending_since(live), error=error))

    def update_layout(self, instruction: TaskPayload) -> None:
        data = instruction.data
        if instruction.worker_rank not in (None, self._rank):
            raise InvalidArgumentError(f"UPDATE_LAYOUT was meant for rank {instruction.worker_rank}.")
        if not {"layout", "base_version"} <= data.keys():
            raise InvalidArgumentError(f"UPDATE_LAYOUT needs layout and base_version, but has {list(data)}.")
        self._migration.propose(data["base_version"], data["layout"], data.get("max_bytes_per_step") or 0)

    def _upload(self, message: Report | Fault) -> None:
        if self.upload_queue is not None:
            self.upload_queue.put(message)


TASK_DISPATCHER: dict[TaskType, Callable[[Any, TaskPayload], None]] = {
    TaskType.PROFILE: DaemonThread.profile,
    TaskType.UPDATE_LAYOUT: DaemonThread.update_layout,
}
