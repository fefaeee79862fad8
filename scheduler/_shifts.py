"""Acting on a shift in traffic before the window ends. The ranks notice it, and report the few steps after it."""

from eplb.scheduler._score import Scorer
from eplb.scheduler._traffic import Traffic
from eplb.scheduler._windows import Window, WindowKey, Windows
from eplb.wire import TaskPayload, TaskType

_QUORUM = 0.25  # of the ranks; one rank's tokens change whenever its requests do
_LARGE_FALL = 0.03  # in balance
_LEAST_STEP = 0.5  # of the usual step's time; smaller ones say little about where the time goes


class Shifts:
    def __init__(self, outbox: list[TaskPayload]) -> None:
        self._outbox = outbox
        self._held: Window | None = None
        self._usual: Traffic | None = None
        self._asked: WindowKey | None = None
        self._followed: WindowKey | None = None

    def ask_the_others(self, windows: Windows) -> None:
        """Once enough ranks have reported a shift, ask all of them for the same steps."""
        for key, part in windows.parts.items():
            if part.part == "shift" and len(part.reports) >= _QUORUM * part.ranks:
                self._ask(key)

    def _ask(self, key: WindowKey) -> None:
        if self._asked is None or key.moment > self._asked.moment or key.instance != self._asked.instance:
            self._asked = key
            self._outbox.append(TaskPayload(TaskType.PROFILE, data={"shift": [key.number, key.end]}))

    def has_followed(self, window: Window) -> bool:
        """Whether a shift within `window` has been acted on. Its earlier steps would only lead back."""
        return self._followed is not None and window.key.window == self._followed.window

    def holds_back(self, window: Window) -> bool:
        """Whether `window` ends in a shift, so that a plan for it would fit neither side. Asks for its last steps."""
        was_held, self._held = self._held, None
        shifted = sum(report.shifted for report in window.reports.values()) >= _QUORUM * window.ranks
        # Never twice in a row, so that restless traffic is still planned for.
        if shifted and self._usual and not was_held:
            self._held = window
            self._ask(window.key)
        return self._held is not None

    def held_for(self, part: Window) -> Window | None:
        return self._held if self._held and self._held.key.moment == part.key.moment else None

    def expect(self, traffic: Traffic) -> None:
        self._usual = traffic

    def is_large(self, part: Window, scorer: Scorer) -> bool:
        """Whether the live layout fits the steps after a shift much worse than those before. If so they count now."""
        if self._usual is None or not part.busy:
            return False
        before, after = (scorer.score(traffic, part.layout) for traffic in (self._usual, part.traffic))
        if before.balance - after.balance < _LARGE_FALL or after.time_per_step < _LEAST_STEP * before.time_per_step:
            return False
        self._followed, self._held = part.key, None
        return True
