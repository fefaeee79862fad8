"""What the scheduler knows of a job, as plain data."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, replace

from eplb.core import SchedulerError
from eplb.scheduler._roster import Roster
from eplb.scheduler._track import TrackRecord
from eplb.scheduler._windows import Window, Windows
from eplb.scheduler._wishes import Wishes as Wishes
from eplb.scheduler._worth import Proposal

DECISIONS = (
    "planned",
    "resent",
    "moving",
    "no_gain",
    "no_payback",
    "on_trial",
    "shifting",
    "paused",
    "observing",
    "idle",
    "error",
)


@dataclass(frozen=True)
class Decision:
    kind: str
    reason: str
    time: float


@dataclass
class JobState:
    """Only the job's own thread touches it. Every other thread reads a snapshot."""

    name: str
    observe_only: bool
    roster: Roster
    wishes: Wishes = field(default_factory=Wishes)
    windows: Windows = field(default_factory=Windows)
    window: Window | None = None  # the newest usable one
    decision: Decision | None = None
    decisions: Counter[str] = field(default_factory=Counter)

    # Of one start of the engine.
    regroups: int = 0
    departed_moves: int = 0  # to ranks that have left the group, like departed_bytes
    departed_bytes: int = 0
    seconds_saved: float | None = None  # of the experts' time, against the first layout seen
    saved_is_estimate: bool = False  # taken from the step time, since the engine does not time its experts

    # Of one group of ranks.
    track: TrackRecord = field(default_factory=TrackRecord)
    proposal: Proposal | None = None  # the newest, sent or not
    stalled_seconds: float = 0.0  # for which windows have come and a plan has not advanced
    dispatch: str | None = None
    rank_speeds: tuple[float, ...] = ()  # 1 is normal; nothing unless some rank was found slow

    # Of the last window with tokens.
    balance_observed: float | None = None  # each step counts by its time
    balance_by_phase: dict[str, float] = field(default_factory=dict)
    time_by_phase: dict[str, float] = field(default_factory=dict)  # shares of the experts' time
    rank_loads: tuple[float, ...] = ()  # over the mean of the ranks that hold experts
    saved_share: float | None = None  # of the experts' time under the first layout seen

    @property
    def paused(self) -> bool:
        return self.wishes.paused

    @property
    def empty_ranks(self) -> tuple[int, ...]:
        return self.window.empty_ranks if self.window else ()

    @property
    def split(self) -> str:
        """Which ranks are known to serve different layouts, or nothing."""
        last = self.windows.last
        return last.problem if last and last.split else self.roster.split()

    def forget_group(self) -> None:
        self.track, self.stalled_seconds, self.rank_speeds, self.rank_loads = TrackRecord(), 0.0, (), ()
        self.balance_by_phase, self.time_by_phase = {}, {}
        self.balance_observed = self.proposal = self.saved_share = None

    def forget_engine(self) -> None:
        self.departed_moves, self.departed_bytes, self.seconds_saved, self.saved_is_estimate = 0, 0, None, False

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
