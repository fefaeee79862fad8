"""One job's state machine: reports and commands in, plans out. It has no socket, file, thread or clock."""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import eplb
from eplb.core import EplbError, ProtocolError, SchedulerError, arrivals, keep_slots, mean_over_peak, rank_load
from eplb.scheduler._options import Options
from eplb.scheduler._roster import Roster, printable
from eplb.scheduler._state import Decision, JobState, SentPlan
from eplb.scheduler._windows import Window, name_ranks
from eplb.scheduler._worth import Proposal, Proposer
from eplb.wire import Fault, Report, TaskPayload, TaskType, check_report, plan_id

log = logging.getLogger("eplb.scheduler")

_HISTORY = 8
# Reports that left before a plan arrived do not show it. Until both have passed it is sent again, not replaced.
_IN_FLIGHT_WINDOWS = 2
_IN_FLIGHT_SECONDS = 0.5
_MOST_PATIENCE_SECONDS = 60.0


class Job:
    """Call `receive` for each upload and then `decide`; whatever lands in `outbox` goes to every rank."""

    def __init__(
        self,
        name: str = "default",
        options: Options | None = None,
        *,
        warm_start: np.ndarray | None = None,
        make_planner: Callable[..., Any] | None = None,
    ) -> None:
        self.name, self.options = name, options or Options()
        self.state = JobState(name, self.options.observe_only, Roster(name, self.options.silent_seconds))
        self.outbox: list[TaskPayload] = []
        self._warm_start = warm_start
        self._make_planner = make_planner or eplb.Planner
        self._proposer: Proposer | None = None
        self._decided: Window | None = None
        self._troubled, self._logged = False, ""

    def receive(self, rank: int, message: object, now: float) -> None:
        try:
            if isinstance(message, ProtocolError):
                raise message
            if not isinstance(message, Report | Fault):
                raise ProtocolError(f"it is a {type(message).__name__}, not a report")
            if not isinstance(message.rank, int | np.integer) or message.rank != rank:
                raise ProtocolError(f"it claims to be from rank {message.rank!r:.20}")
            if isinstance(message, Fault):
                self.state.roster.fail(rank, message.reason)
                return
            check_report(message)
            self.options.check_shape(message)
        except ProtocolError as error:
            self.state.roster.refuse(rank, str(error))
            return
        self.state.roster.accept(message, now)
        self.state.windows.add(message, now)

    def review(self, now: float) -> None:
        """Log what keeps the job from balancing. Ranks that have all left, or not yet reported, are no trouble."""
        serving = any(rank.connected and rank.report for rank in self.state.roster.ranks.values())
        trouble = self.state.roster.trouble(now) if serving else ""
        # Only at the second look, since ranks that start or stop together do so moments apart.
        lasting = trouble if self._troubled else ""
        if lasting and lasting != self._logged:
            log.warning("job %s: balancing waits and the layout stays: %s", self.name, lasting)
        self._troubled, self._logged = bool(trouble), lasting

    def decide(self, now: float) -> None:
        """Act on the newest complete window, once. Older ones that came meanwhile are skipped."""
        window = self.state.windows.last
        if window is None or window is self._decided:
            return
        self._decided = window
        try:
            self._note(*self._choose(window, now), now)
        except Exception as error:
            expected = isinstance(error, EplbError)
            if not expected and not (self.state.decision and self.state.decision.kind == "error"):
                log.exception("job %s: planning failed", self.name)
            self._proposer, cause = None, str(error) if expected else repr(error)
            self._note("error", f"planning failed, which costs this window: {printable(cause)}", now)

    def _choose(self, window: Window, now: float) -> tuple[str, str]:
        if window.problem:
            return "error", window.problem
        known, self.state.window = self.state.window, window
        if not known or (known.instance, known.layout.shape) != (window.instance, window.layout.shape):
            self.state.forget_engine()
            self._proposer = None
            if problem := self._aim_at_warm_start(window):
                return "error", problem
        busy = window.total.any()
        if busy:
            self.state.balance_observed = mean_over_peak(rank_load(window.steps, window.layout))
            self.state.track.observe(window)
        if any(rank.fault for rank in self.state.roster.ranks.values() if rank.connected):
            return "error", self.state.roster.trouble(now)
        if verdict := self._pursue_goal(window, now) or self._follow_up(window, now):
            return verdict
        if self.state.paused:
            return "paused", "paused by an operator; `eplb resume` continues"
        if not busy:
            return "idle", "no tokens in this window"
        return self._weigh(window, now)

    def _aim_at_warm_start(self, window: Window) -> str:
        layout = self._warm_start
        # Ranks past version 0 were balanced while this scheduler was away, on newer traffic than the file's.
        if layout is None or window.version or self.options.observe_only:
            return ""
        if layout.shape != window.layout.shape or layout.max() + 1 != window.experts:
            return (
                f"skipped the warm start: its layout is {layout.shape} with {layout.max() + 1} experts, but the ranks "
                f"have {window.layout.shape} with {window.experts}"
            )
        self.state.goal = (layout, "the warm start")
        return ""

    def _pursue_goal(self, window: Window, now: float) -> tuple[str, str] | None:
        if self.state.goal is None:
            return None
        layout, name = self.state.goal
        if not (moves := int(arrivals(window.layout, layout).sum())):
            # A plan in flight may still take the ranks away from it, so a paused job keeps its goal.
            self.state.goal = self.state.goal if self.state.paused else None
            return None
        if not (self.state.sent and window.pending_plans == {self.state.sent.id}):
            self._send(window, keep_slots(window.layout, layout), now)
        return "moving", f"{moves} moves left to reach {name}"

    def _follow_up(self, window: Window, now: float) -> tuple[str, str] | None:
        pending, sent = window.pending_plans, self.state.sent
        if len(pending) == 1 and pending != {0}:
            return "moving", "all ranks are carrying out a plan"
        if sent is None or sent.payload.data["base_version"] != window.version:
            return None
        if self.state.windows.completed - sent.windows > _IN_FLIGHT_WINDOWS and now - sent.time > sent.patience:
            return None
        self.outbox.append(sent.payload)
        lacking = [rank for rank, report in window.reports.items() if report.pending_plan != sent.id]
        return "resent", f"sent the plan again, since {name_ranks(lacking)} did not hold it yet"

    def _weigh(self, window: Window, now: float) -> tuple[str, str]:
        proposal, limit = self._propose(window), self.options.payback_steps
        self.state.proposal = proposal
        if not proposal.moves:
            if proposal.dear:
                return "no_payback", f"{proposal}: at the measured copy time, none pays within {limit} steps"
            return "no_gain", str(proposal)
        self.state.track.watch(proposal, sent=False)
        if self.options.observe_only:
            return "observing", f"observing only: {proposal}"
        steps = None if proposal.required else proposal.payback_steps
        if steps is not None and steps > limit:
            return "no_payback", f"{proposal}, but would not repay the copying within {limit} steps"
        if not proposal.required and (trials := self.state.track.trials_needed(proposal.gain)):
            return "on_trial", (
                f"{proposal}, but the last {self.state.track.misses} plans gained far less than predicted; "
                f"waiting until plans hold on paper for {trials} more windows"
            )
        self._adopt(window, proposal, now)
        return "planned", f"{proposal}, repaid in {math.ceil(steps)} steps" if steps else str(proposal)

    def _propose(self, window: Window, forced: bool = False) -> Proposal:
        self._proposer = self._proposer or Proposer(window, self.options, self._make_planner)
        return self._proposer.propose(window, forced=forced)

    def _adopt(self, window: Window, proposal: Proposal, now: float) -> None:
        self.state.track.watch(proposal, sent=True)
        if not (self.state.history and np.array_equal(self.state.history[-1], window.layout)):
            self.state.history = (*self.state.history, window.layout)[-_HISTORY:]
        self._send(window, proposal.after, now)

    def _send(self, window: Window, layout: np.ndarray, now: float) -> None:
        data = {"layout": layout, "base_version": window.version}
        if self.options.max_bytes_per_step:
            data["max_bytes_per_step"] = self.options.max_bytes_per_step
        payload = TaskPayload(TaskType.UPDATE_LAYOUT, data=data)
        patience = _IN_FLIGHT_SECONDS
        if self.state.sent and self.state.sent.payload.data["base_version"] == window.version:
            # The last one never took. While one rank fails, each new plan makes all the others copy in vain.
            patience = min(2 * self.state.sent.patience, _MOST_PATIENCE_SECONDS)
        self.state.sent = SentPlan(
            payload, plan_id(window.version, layout), self.state.windows.completed, now, patience
        )
        self.outbox.append(payload)

    def _note(self, kind: str, reason: str, now: float) -> None:
        last, self.state.decision = self.state.decision, Decision(kind, reason, now)
        self.state.decisions[kind] += 1
        changed = last is None or last.kind != kind or (kind in ("planned", "error") and last.reason != reason)
        level = logging.DEBUG if not changed else logging.ERROR if kind == "error" else logging.INFO
        log.log(level, "job %s: %s", self.name, reason)

    def pause(self, now: float) -> dict[str, Any]:
        self.state.paused = True
        return self._answer("paused", "paused by an operator; a plan that was already sent still completes", now)

    def resume(self, now: float) -> dict[str, Any]:
        self.state.paused, self.state.goal = False, None
        return self._answer("idle", "resumed; the next window decides", now)

    def rebalance(self, now: float, dry_run: bool = False) -> dict[str, Any]:
        """Plan on the last window whatever the gain, the payback, the back-off or a pause say."""
        window = self.state.usable_window(to_move=not dry_run)
        if not window.total.any():
            raise SchedulerError(f"the last window of job {self.name} had no tokens. Send it traffic and try again.")
        proposal = self._propose(window, forced=True)
        sent = bool(proposal.moves) and not dry_run
        if sent:
            # A goal, because the ranks may have moved on since this window and would then skip a plain plan.
            self.state.goal, self.state.proposal = (proposal.after, "the layout that an operator asked for"), proposal
            self._adopt(window, proposal, now)
            self._note("planned", f"an operator asked to rebalance: {proposal}", now)
        return {
            "job": self.name,
            "reason": str(proposal),
            "sent": sent,
            "moves": proposal.moves,
            "bytes": int(proposal.moves * window.most("expert_bytes")),
            "balance_before": proposal.balance_before,
            "balance_after": proposal.balance_after,
            "payback_steps": None if proposal.payback_steps == math.inf else proposal.payback_steps,
        }

    def rollback(self, now: float) -> dict[str, Any]:
        window = self.state.usable_window(to_move=True)
        if not self.state.history:
            raise SchedulerError(f"job {self.name} has no earlier layout: this scheduler has no plan left to undo.")
        self.state.paused, self.state.goal = True, (self.state.history[-1], "the layout before the last plan")
        self.state.history = self.state.history[:-1]
        self.state.sent = self.state.proposal = None
        self._pursue_goal(window, now)
        return self._answer("moving", "rolling back the last plan, and paused until `eplb resume`", now)

    def _answer(self, kind: str, reason: str, now: float) -> dict[str, Any]:
        self._note(kind, reason, now)
        return {"job": self.name, "paused": self.state.paused, "reason": reason}
