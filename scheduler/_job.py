"""One job's state machine: reports and commands in, plans out. It has no socket, file, thread or clock."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import eplb
from eplb.core import EplbError, InvalidArgumentError, ProtocolError, SchedulerError, arrivals
from eplb.scheduler._courier import Verdict
from eplb.scheduler._decider import Decider
from eplb.scheduler._options import Options, rank_list
from eplb.scheduler._roster import Roster, printable
from eplb.scheduler._state import Decision, JobState
from eplb.scheduler._windows import Window, name_ranks
from eplb.scheduler._wishes import Wishes, drain_obstacle
from eplb.wire import Fault, Report, TaskPayload, check_report

log = logging.getLogger("eplb.scheduler")


class Job:
    """Call `receive` for each upload and then `decide`; whatever lands in `outbox` goes to every rank."""

    def __init__(
        self,
        name: str = "default",
        options: Options | None = None,
        *,
        warm_start: np.ndarray | None = None,
        make_planner: Callable[..., Any] | None = None,
        wishes: Wishes | None = None,
    ) -> None:
        self.name, self.options = name, options or Options()
        roster = Roster(name, self.options.silent_seconds)
        self.state = JobState(
            name, self.options.observe_only, roster, wishes or Wishes(drained=self.options.down_ranks)
        )
        self.outbox: list[TaskPayload] = []
        self._warm_start = warm_start
        self._make_planner = make_planner or eplb.Planner
        self._decider: Decider | None = None
        self._decided: tuple[Window | None, Window | None] = (None, None)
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
        windows = self.state.windows
        decided, self._decided = self._decided, (windows.last, windows.last_part)
        for window in self._decided:
            if window is None or window in decided:
                continue
            try:
                verdict = self._choose(window, now)
            except Exception as error:
                verdict = self._give_up_window(error)
            if verdict:
                self._note(*verdict, now)
        if self._decider and not self.state.paused:
            self._decider.shifts.ask_the_others(windows)

    def _choose(self, window: Window, now: float) -> Verdict | None:
        if window.problem:
            return "error", window.problem
        decider = self._decider if self._decider and self._decider.group.reported(window) else None
        if window.part == "shift":
            return decider.react(window, now) if decider else None
        previous, self.state.window = self.state.window, window
        if decider is None:
            decider = self._meet_group(window, previous)
            if problem := decider.take_up_wishes(window, self._warm_start):
                return "error", problem
        verdict = decider.choose(window, now)
        self.state.stalled_seconds = decider.courier.stalled_seconds(window, verdict[0], now)
        return verdict

    def _meet_group(self, window: Window, previous: Window | None) -> Decider:
        state = self.state
        if previous and previous.instance == window.instance:
            members = set(window.members)
            departed = [report for report in previous.reports.values() if report.member not in members]
            state.departed_moves += sum(report.experts_moved for report in departed)
            state.departed_bytes += sum(report.bytes_moved for report in departed)
            log.info("job %s: regrouped from %d to %d ranks", self.name, previous.ranks, window.ranks)
        else:
            state.forget_engine()
        state.forget_group()
        state.regroups, state.dispatch = window.key.epoch, self.options.planner.get("dispatch", window.first.dispatch)
        self._decider = Decider(state, window, self.options, self.outbox, self._make_planner)
        return self._decider

    def _give_up_window(self, error: Exception) -> Verdict:
        expected = isinstance(error, EplbError)
        if not expected and not (self.state.decision and self.state.decision.kind == "error"):
            log.error("job %s: planning failed", self.name, exc_info=error)
        if self._decider:
            self._decider.group.drop_planner()
        return "error", f"planning failed, which costs this window: {printable(error if expected else repr(error))}"

    def _note(self, kind: str, reason: str, now: float) -> None:
        last, self.state.decision = self.state.decision, Decision(kind, reason, now)
        self.state.decisions[kind] += 1
        changed = last is None or last.kind != kind or (kind in ("planned", "error") and last.reason != reason)
        level = logging.DEBUG if not changed else logging.ERROR if kind == "error" else logging.INFO
        log.log(level, "job %s: %s", self.name, reason)

    def pause(self, now: float) -> dict[str, Any]:
        self.state.wishes = replace(self.state.wishes, paused=True)
        return self._answer("paused", "paused by an operator; a plan that was already sent still completes", now)

    def resume(self, now: float) -> dict[str, Any]:
        self.state.wishes = replace(self.state.wishes, paused=False).aiming_at(None)
        return self._answer("idle", "resumed; the next window decides", now)

    def rebalance(self, now: float, dry_run: bool = False) -> dict[str, Any]:
        """Plan on the last window with tokens, whatever the gain, the payback, the back-off or a pause say."""
        window, decider = self._at_work(to_move=not dry_run)
        if not decider.group.traffic.total.any():
            raise SchedulerError(f"job {self.name} has had no tokens yet. Send it traffic and try again.")
        proposal = decider.group.proposer.force(decider.group.situation(window))
        sent = bool(proposal.moves) and not dry_run
        reason = str(proposal) if proposal.moves else f"balance is {proposal.balance_before:.3f}; no move raises it"
        if sent:
            # A goal, because the ranks may have moved on since this window and would then skip a plain plan.
            self.state.wishes = self.state.wishes.aiming_at(proposal.after, "the layout that an operator asked for")
            self.state.proposal = proposal
            decider.adopt(window, proposal, now)
            self._note("planned", f"an operator asked to rebalance: {proposal}", now)
        return {
            "job": self.name,
            "reason": reason,
            "sent": sent,
            "moves": proposal.moves,
            "bytes": int(proposal.moves * window.most("expert_bytes")),
            "balance_before": proposal.balance_before,
            "balance_after": proposal.balance_after,
            "payback_steps": None if proposal.payback_steps == math.inf else proposal.payback_steps,
        }

    def rollback(self, now: float) -> dict[str, Any]:
        self._at_work(to_move=True)
        if not (history := self.state.wishes.history):
            raise SchedulerError(f"job {self.name} has no earlier layout: this scheduler has no plan left to undo.")
        wishes = replace(self.state.wishes, paused=True, history=history[:-1])
        self._grant(wishes.aiming_at(history[-1], "the layout before the last plan"), now)
        return self._answer("moving", "rolling back the last plan, and paused until `eplb resume`", now)

    def drain(self, now: float, ranks: Sequence[int]) -> dict[str, Any]:
        """Move every expert off `ranks`, also while paused or idle."""
        return self._set_drained("drain", ranks, now)

    def undrain(self, now: float, ranks: Sequence[int]) -> dict[str, Any]:
        return self._set_drained("undrain", ranks, now)

    def _set_drained(self, verb: str, named: Sequence[int], now: float) -> dict[str, Any]:
        if not (ranks := list(rank_list(verb, named))):
            raise InvalidArgumentError(f"name at least one rank to {verb}.")
        window, _ = self._at_work(to_move=True)
        before = set(self.state.wishes.drained)
        drained = tuple(sorted(before | set(ranks) if verb == "drain" else before - set(ranks)))
        if ranks[-1] >= window.ranks:
            raise InvalidArgumentError(f"there is no rank {ranks[-1]}; the job has ranks 0 to {window.ranks - 1}.")
        if obstacle := drain_obstacle(window, drained):
            raise SchedulerError(f"cannot {verb} {name_ranks(ranks)}: {obstacle}")
        if set(drained) == before:
            reason = f"nothing to do: {name_ranks(ranks)} {'already' if verb == 'drain' else 'not'} drained"
            return {"job": self.name, "paused": self.state.paused, "reason": reason, "drained": [*drained], "moves": 0}
        moves = self._grant(replace(self.state.wishes, drained=drained).aiming_at(None), now)
        answer = self._answer("moving", f"{verb}ing {name_ranks(ranks)} with {moves} move{'s' * (moves != 1)}", now)
        return answer | {"drained": [*drained], "moves": moves}

    def _at_work(self, to_move: bool) -> tuple[Window, Decider]:
        window = self.state.usable_window(to_move)
        assert self._decider is not None
        return window, self._decider

    def _grant(self, wishes: Wishes, now: float) -> int:
        """Start on new wishes at once, or keep the old ones if no layout fits them. Returns the moves."""
        window, decider = self._at_work(to_move=True)
        old, self.state.wishes = self.state.wishes, wishes
        decider.courier.forget()
        try:
            decider.pursue_goal(window, now)
        except Exception:
            self.state.wishes = old
            raise
        goal, self.state.proposal = self.state.wishes.goal, None
        return 0 if goal is None else int(arrivals(window.layout, goal).sum())

    def _answer(self, kind: str, reason: str, now: float) -> dict[str, Any]:
        self._note(kind, reason, now)
        return {"job": self.name, "paused": self.state.paused, "reason": reason}
