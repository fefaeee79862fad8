"""Getting a plan to the ranks, and seeing whether it advances."""

from dataclasses import dataclass

import numpy as np

from eplb.scheduler._windows import Window, Windows, name_ranks
from eplb.wire import TaskPayload, TaskType, plan_id

# Reports that left before a plan arrived do not show it. Until both have passed it is sent again, not replaced.
_IN_FLIGHT_WINDOWS = 2
_IN_FLIGHT_SECONDS = 0.5
_MOST_PATIENCE_SECONDS = 60.0

Verdict = tuple[str, str]  # one of DECISIONS, and the reason


@dataclass(frozen=True)
class SentPlan:
    payload: TaskPayload
    id: int
    base_version: int
    windows: int  # complete ones, when it was made
    time: float
    patience: float


class Courier:
    def __init__(self, outbox: list[TaskPayload], windows: Windows, max_bytes_per_step: int | None) -> None:
        self._outbox, self._windows, self._max_bytes_per_step = outbox, windows, max_bytes_per_step
        self.forget()

    def forget(self) -> None:
        self._sent: SentPlan | None = None
        self._waiting: tuple[int, float] | None = None  # the version that a plan is to leave, and since when

    def send(self, window: Window, layout: np.ndarray, now: float) -> None:
        data = {"layout": layout, "base_version": window.version}
        if self._max_bytes_per_step:
            data["max_bytes_per_step"] = self._max_bytes_per_step
        payload = TaskPayload(TaskType.UPDATE_LAYOUT, data=data)
        patience = _IN_FLIGHT_SECONDS
        if self._sent and self._sent.base_version == window.version:
            # The last one never took. While one rank fails, each new plan makes all the others copy in vain.
            patience = min(2 * self._sent.patience, _MOST_PATIENCE_SECONDS)
        identity = plan_id(window.version, layout)
        self._sent = SentPlan(payload, identity, window.version, self._windows.completed, now, patience)
        self._outbox.append(payload)

    def has_arrived(self, window: Window) -> bool:
        return self._sent is not None and window.pending_plans == {self._sent.id}

    def follow_up(self, window: Window, now: float) -> Verdict | None:
        """A verdict while a plan is under way, and nothing once a new one may be made."""
        pending, sent = window.pending_plans, self._sent
        if len(pending) == 1 and pending != {0}:
            return "moving", "all ranks are carrying out a plan"
        if sent is None or sent.base_version != window.version:
            return None
        if self._windows.completed - sent.windows > _IN_FLIGHT_WINDOWS and now - sent.time > sent.patience:
            return None
        self._outbox.append(sent.payload)
        lacking = [rank for rank, report in window.reports.items() if report.pending_plan != sent.id]
        return "resent", f"sent the plan again, since {name_ranks(lacking)} did not hold it yet"

    def stalled_seconds(self, window: Window, decision: str, now: float) -> float:
        """Timed from window to window, since ranks commit only while they step and an idle engine is not stuck."""
        under_way = decision in ("moving", "resent") or (decision == "planned" and self._waiting is not None)
        if not under_way or (self._waiting and self._waiting[0] != window.version):
            self._waiting = None
        if under_way and decision != "planned":
            self._waiting = self._waiting or (window.version, now)
        return now - self._waiting[1] if self._waiting else 0.0
