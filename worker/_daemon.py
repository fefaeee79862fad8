"""The daemon thread: instructions in, reports out."""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eplb.core import EplbError, InvalidArgumentError
from eplb.wire import Fault, Report, TaskPayload, TaskType
from eplb.worker.agree import Migration
from eplb.worker.record import Reporter

log = logging.getLogger("eplb.worker")

# Carries no instruction; the thread only looks whether there is something to stage.
WAKE = object()
# The link has a new session, perhaps with another scheduler.
RECONNECTED = object()


def means_stop(instruction: object) -> bool:
    return instruction is None or (isinstance(instruction, str) and instruction == "exit")


class DaemonThread:
    def __init__(self, migration: Migration, reporter: Reporter, upload_queue: Any, staged: Callable[[], None]) -> None:
        self.work_for(migration, reporter, upload_queue, staged)
        # Held while the thread uses the device, so that holding it keeps the thread still.
        self.gate = threading.Lock()
        self.last_error = ""
        self.stop_reason = ""
        self.failed = False
        self._unreported = ""
        self.hindrance = ""  # why nothing can be committed for now; every report says so

    def work_for(self, migration: Migration, reporter: Reporter, upload_queue: Any, staged: Callable[[], None]) -> None:
        """Without an `upload_queue` nothing is sent. `staged` is called whenever the migration may have changed."""
        self._migration, self._reporter, self._rank = migration, reporter, reporter.identity.rank
        self.upload_queue, self._staged, self._skipped = upload_queue, staged, 0

    def run(self, instruction_queue: Any) -> None:
        try:
            while not means_stop(instruction := instruction_queue.get()):
                with self.gate:
                    if instruction is RECONNECTED:
                        self._migration.forget_limited_plan()
                    elif instruction is not WAKE:
                        self._attempt("an instruction", lambda: self._handle(instruction))
                    self._attempt("staging", self._migration.advance)
                    self._staged()
        except BaseException as error:
            self.give_up(f"its daemon thread failed: {error!r}")
        else:
            self.give_up("its daemon thread was told to stop", logging.INFO)

    def give_up(self, reason: str, level: int = logging.ERROR) -> None:
        """Serve the live layout from now on, and say so. Safe on any thread."""
        self._migration.stop()
        self._staged()
        if self.stop_reason:
            return
        self.stop_reason = reason
        log.log(level, "rank %d keeps its layout and no longer balances: %s", self._rank, reason)
        if level >= logging.ERROR:
            self.failed, self.last_error = True, reason
            self.report_standing()

    def report_standing(self) -> None:
        """Send the layout when no windows go out, so that the scheduler can name a split. Safe on any thread."""
        self._upload(replace(self._reporter.standing(self._migration.live), error=self.hindrance[:500]))
        if self.failed:
            self._upload(Fault(self._rank, self.stop_reason))

    def _attempt(self, what: str, action: Callable[[], None]) -> None:
        try:
            action()
        except Exception as error:
            expected = isinstance(error, EplbError)
            self.complain(f"{what} failed: {error if expected else repr(error)}", traceback=not expected)

    def complain(self, problem: str, traceback: bool = False) -> None:
        log.warning("rank %d: %s", self._rank, problem, exc_info=traceback)
        self.last_error = self._unreported = problem[:500]

    def _handle(self, instruction: object) -> None:
        if isinstance(instruction, TaskPayload) and instruction.task_type in TASK_DISPATCHER:
            TASK_DISPATCHER[instruction.task_type](self, instruction)
        else:
            self.complain(f"skipped an unknown instruction: {instruction!r:.100}")

    def profile(self, instruction: TaskPayload) -> None:
        """Take a block of steps from the forward thread, or a question from outside, and report if that is due."""
        report = self._reporter.answer(instruction.data, self._migration.live)
        if report is None or self.stop_reason:
            return
        if (skipped := self._reporter.windows.skipped) > self._skipped:
            self._skipped = skipped
            self.complain(f"its daemon thread is slower than the windows; {skipped} went unreported so far")
        error, self._unreported = self._unreported or self.hindrance[:500], ""
        # A plan that completed after the window closed was still pending then.
        pending = self._migration.pending_since(instruction.data.get("live") or self._migration.live)
        self._upload(replace(report, pending_plan=pending, error=error))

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
