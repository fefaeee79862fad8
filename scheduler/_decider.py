"""From a complete window to a verdict: wait, go on with a plan, or make one."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from eplb.core import arrivals, keep_slots, used_slots
from eplb.scheduler._courier import Courier, Verdict
from eplb.scheduler._group import RankGroup
from eplb.scheduler._options import Options
from eplb.scheduler._shifts import Shifts
from eplb.scheduler._state import JobState
from eplb.scheduler._windows import Window, name_ranks
from eplb.scheduler._wishes import drain_obstacle, is_ready
from eplb.scheduler._worth import Proposal
from eplb.wire import TaskPayload


class Decider:
    """Lasts as long as one group of ranks does. `window` is the first that they reported."""

    def __init__(
        self,
        state: JobState,
        window: Window,
        options: Options,
        outbox: list[TaskPayload],
        make_planner: Callable[..., Any],
    ) -> None:
        self._state, self._options = state, options
        self.group = RankGroup(state, window, options, make_planner)
        self.courier = Courier(outbox, state.windows, options.max_bytes_per_step)
        self.shifts = Shifts(outbox)

    def take_up_wishes(self, window: Window, warm_start: np.ndarray | None) -> str:
        """Fit the operator's wishes to these ranks. Returns what had to be dropped, and why."""
        state, problems = self._state, []
        state.wishes = state.wishes.for_ranks_of(window)
        if obstacle := drain_obstacle(window, state.wishes.drained):
            problems.append(f"gave up draining {name_ranks(list(state.wishes.drained))}: {obstacle}")
            state.wishes = replace(state.wishes, drained=window.empty_ranks)
        # Ranks past version 0 were balanced while this scheduler was away, on newer traffic than the file's.
        if warm_start is not None and not (window.version or window.key.epoch or state.observe_only):
            if misfit := _misfit(warm_start, window):
                problems.append(f"skipped the warm start: {misfit}")
            elif state.wishes.goal is None:
                state.wishes = state.wishes.aiming_at(warm_start, "the warm start")
        return "; ".join(problems)

    def choose(self, window: Window, now: float) -> Verdict:
        outdated = self.shifts.has_followed(window)
        if window.busy:
            self.group.observe(window, learn=not outdated)
        if verdict := self._reason_not_to_plan(window, now):
            return verdict
        if not window.busy:
            return "idle", "no tokens in this window"
        if outdated or self.shifts.holds_back(window):
            return "shifting", "traffic shifted within this window, so only the steps after the shift count"
        return self._weigh(window, now)

    def react(self, part: Window, now: float) -> Verdict | None:
        """Decide on the steps just after a shift, if that is large."""
        state = self._state
        if state.paused or state.wishes.goal is not None or self._has_stopped_rank() or part.pending_plans != {0}:
            return None
        if self.shifts.is_large(part, self.group.scorer):
            self.group.traffic = part.traffic
            kind, reason = self.courier.follow_up(part, now) or self._weigh(part, now)
            return kind, f"traffic shifted: {reason}"
        held = self.shifts.held_for(part)
        return self._weigh(held, now) if held else None

    def _has_stopped_rank(self) -> bool:
        return any(rank.fault for rank in self._state.roster.ranks.values() if rank.connected)

    def _reason_not_to_plan(self, window: Window, now: float) -> Verdict | None:
        if self._has_stopped_rank():
            return "error", self._state.roster.trouble(now)
        if verdict := self.pursue_goal(window, now) or self.courier.follow_up(window, now):
            return verdict
        return ("paused", "paused by an operator; `eplb resume` continues") if self._state.paused else None

    def pursue_goal(self, window: Window, now: float) -> Verdict | None:
        """Send the ranks towards what an operator asked for, whatever it gains or costs."""
        state = self._state
        if state.observe_only:
            return None
        self._make_goal_ready(window)
        goal = state.wishes.goal
        if goal is None:
            return None
        if np.array_equal(np.sort(goal), np.sort(window.layout)):
            # A plan in flight may still take the ranks away from it, so a paused job keeps its goal.
            state.wishes = state.wishes if state.paused else state.wishes.aiming_at(None)
            return None
        if not self.courier.has_arrived(window):
            self.courier.send(window, keep_slots(window.layout, goal), now)
        return "moving", f"{arrivals(window.layout, goal).sum()} moves left to reach {state.wishes.goal_name}"

    def _make_goal_ready(self, window: Window) -> None:
        """No goal may refill a drained rank, and a drain that the ranks do not show yet becomes a goal."""
        wishes = self._state.wishes
        wanted = window.layout if wishes.goal is None else wishes.goal
        if not is_ready(wanted, window, wishes.drained):
            goal = self.group.proposer.make_ready(self.group.situation(window), wanted, improve=wishes.goal is None)
            name = f"a layout without {name_ranks(list(wishes.drained))}" if wishes.drained else "a layout on all ranks"
            self._state.wishes = wishes.aiming_at(goal, wishes.goal_name or name)

    def _weigh(self, window: Window, now: float) -> Verdict:
        track, limit = self._state.track, self._options.payback_steps
        self.shifts.expect(self.group.traffic)
        proposal = self._state.proposal = self.group.proposer.propose(self.group.situation(window))
        if not proposal.moves:
            if proposal.dear:
                return "no_payback", f"{proposal}: at the measured copy time, none pays within {limit} steps"
            return "no_gain", str(proposal)
        track.watch(proposal, sent=False)
        if self._options.observe_only:
            return "observing", f"observing only: {proposal}"
        steps = None if proposal.required else proposal.payback_steps
        if steps is not None and steps > limit:
            return "no_payback", f"{proposal}, but would not repay their cost within {limit} steps"
        if not proposal.required and (trials := track.trials_needed(proposal.gain)):
            return "on_trial", (
                f"{proposal}, but the last {track.misses} plans gained far less than predicted; "
                f"waiting until plans hold on paper for {trials} more windows"
            )
        self.adopt(window, proposal, now)
        return "planned", f"{proposal}, repaid in {math.ceil(steps)} steps" if steps else str(proposal)

    def adopt(self, window: Window, proposal: Proposal, now: float) -> None:
        self._state.track.watch(proposal, sent=True)
        self._state.wishes = self._state.wishes.remembering(window.layout)
        self.courier.send(window, proposal.after, now)


def _misfit(layout: np.ndarray, window: Window) -> str:
    if layout.shape != window.layout.shape or layout.max() + 1 != window.experts:
        return (
            f"its layout is {layout.shape} with {layout.max() + 1} experts, but the ranks have "
            f"{window.layout.shape} with {window.experts}"
        )
    wanted, slots = used_slots(layout), used_slots(window.layout)
    if (layer := (wanted != slots).argmax()) or wanted[0] != slots[0]:
        return f"it has {wanted[layer]} slots a rank in layer {layer}, but the ranks have {slots[layer]}"
    return ""
