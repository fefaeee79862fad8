"""What the scheduler knows of a job, as plain data."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, replace

import numpy as np

from eplb.core import SchedulerError
from eplb.scheduler._roster import Roster
from eplb.scheduler._windows import Window, Windows
from eplb.scheduler._worth import Proposal, TrackRecord
from eplb.wire import TaskPayload

DECISIONS = ("planned", "resent", "moving", "no_gain", "no_payback", "on_trial", "paused", "observing", "idle", "error")


@dataclass(frozen=True)
class Decision:
    kind: str
    reason: str
    time: float


@dataclass(frozen=True)
class SentPlan:
    payload: TaskPayload
    id: int
    windows: int  # complete ones, when it was made
    time: float
    patience: float


@dataclass
class JobState:
    """Only the job's own thread touches it. Every other thread reads a snapshot."""

    name: str
    observe_only: bool
    roster: Roster
    windows: Windows = field(default_factory=Windows)
    window: Window | None = None  # the newest usable one
    paused: bool = False
    decision: Decision | None = None
    decisions: Counter[str] = field(default_factory=Counter)
    # The rest belongs to one start of the engine.
    track: TrackRecord = field(default_factory=TrackRecord)
    balance_observed: float | None = None
    proposal: Proposal | None = None  # the newest, sent or not
    sent: SentPlan | None = None
    goal: tuple[np.ndarray, str] | None = None  # a layout that an operator asked for, and its name
    history: tuple[np.ndarray, ...] = ()  # the layouts that a rollback returns to, newest last

    def forget_engine(self) -> None:
        self.track, self.history = TrackRecord(), ()
        self.balance_observed = self.proposal = self.sent = self.goal = None

    def usable_window(self, to_move: bool = False) -> Window:
        if to_move and self.observe_only:
            raise SchedulerError("this scheduler only observes. Restart it without --observe-only to move experts.")
        if self.window is None:
            raise SchedulerError(f"the ranks of job {self.name} have not all reported a window yet. See `eplb status`.")
        return self.window

    def snapshot(self) -> "JobState":
        """A copy whose figures no later event changes. Arrays are shared, since none is written twice."""
        return replace(
            self,
            roster=self.roster.snapshot(),
            windows=copy(self.windows),
            decisions=self.decisions.copy(),
            track=copy(self.track),
        )
