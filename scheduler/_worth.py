"""Making plans, and what their moves cost against the time that they save."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eplb.core import SchedulerError, arrivals, check_layout, used_slots
from eplb.scheduler._options import Options
from eplb.scheduler._score import Score, Scorer, unit_seconds
from eplb.scheduler._traffic import Traffic
from eplb.scheduler._windows import Window
from eplb.scheduler._wishes import is_ready

# An allowance for what any plan costs besides its copies: a vote at every step, and the engine's new tables.
_STEPS_PER_PLAN = 3
_NO_GAIN_SUFFICES = 2.0
_ROOM = 0.01  # with less balance to gain than this, the price is not what stopped a plan
_RULES = ("pinned", "group_locality", "survive")  # options that may need moves, whatever those gain


@dataclass(frozen=True)
class Proposal:
    before: np.ndarray
    after: np.ndarray
    moves: int
    balance_before: float
    balance_after: float
    balance_bound: float
    payback_steps: float | None  # until the time saved equals the plan's cost; None if either is unknown
    dear: bool  # the measured cost of a move, not the planner's usual one, set the price
    required: bool  # it places pinned experts or groups, whatever it gains
    planner_seconds: float

    @property
    def gain(self) -> float:
        return self.balance_after - self.balance_before

    def __str__(self) -> str:
        if self.moves:
            return f"{self.moves} moves take balance from {self.balance_before:.3f} to {self.balance_after:.3f}"
        return f"balance is {self.balance_before:.3f}, and no plan gains enough to be worth its moves"


@dataclass(frozen=True)
class Situation:
    """What a plan is made for."""

    window: Window
    traffic: Traffic
    scorer: Scorer
    drained: Sequence[int]


class Proposer:
    """One group's planner, with moves priced by what the ranks have measured."""

    def __init__(self, window: Window, options: Options, make_planner: Callable[..., Any]) -> None:
        shape = (window.ranks, window.slots, window.first.nodes, window.first.groups)
        self._planner = make_planner(*shape, **options.planner_keywords(window.layers))
        if (slots := used_slots(window.layout)).min() < window.slots:
            self._planner.layer_slots = slots.tolist()
        self._blank, self._options = copy.deepcopy(self._planner), options

    def propose(self, situation: Situation) -> Proposal:
        window, limit = situation.window, self._options.payback_steps
        live = situation.scorer.score(situation.traffic, window.layout)
        price = 0.0
        if unit := unit_seconds(window, live):
            # A dear copy should buy a smaller plan that pays, not a large one that is turned down.
            layer_seconds = unit * live.ideal_time / (live.traffic.weights.sum() * window.layers)
            price = min(self._move_seconds(window) / (layer_seconds * limit), 1e6)
        self._planner.move_cost = max(price, self._blank.move_cost)
        proposal = self._plan(self._planner, situation, live)
        refused = not proposal.required and (proposal.payback_steps or 0) > limit
        if refused and any(self._options.planner.get(rule) for rule in _RULES):
            # The moves that a rule needs must not be turned down with the others.
            needed = self._plan(_changed(self._blank, min_gain=_NO_GAIN_SUFFICES), situation, live)
            return needed if needed.moves else proposal
        return proposal

    def force(self, situation: Situation) -> Proposal:
        """The best plan for this traffic alone, at no price. Memory would hold back moves in steady traffic."""
        live = situation.scorer.score(situation.traffic, situation.window.layout)
        return self._plan(_changed(self._blank, min_gain=1e-9, move_cost=0.0), situation, live)

    def make_ready(self, situation: Situation, layout: np.ndarray, *, improve: bool) -> np.ndarray:
        """`layout` with every expert, the drained ranks empty and the others full."""
        planner = _changed(self._planner, min_gain=0.0 if improve else _NO_GAIN_SUFFICES)
        live = situation.scorer.score(situation.traffic, situation.window.layout)
        return _run(planner, situation, live, layout).layout

    def _plan(self, planner: Any, situation: Situation, live: Score) -> Proposal:
        began = time.perf_counter()  # only reported; no decision depends on it
        plan = _run(planner, situation, live, situation.window.layout)
        seconds = time.perf_counter() - began
        return Proposal(
            before=situation.window.layout,
            after=plan.layout,
            moves=int(plan.moves),
            balance_before=float(plan.balance_before),
            balance_after=float(plan.balance_after),
            balance_bound=float(plan.balance_bound),
            payback_steps=self._payback(situation, live, plan.layout) if plan.moves else None,
            dear=planner.move_cost > self._blank.move_cost and plan.balance_bound - plan.balance_before > _ROOM,
            required=bool(plan.moves and plan.gain < planner.min_gain),
            planner_seconds=seconds,
        )

    def _move_seconds(self, window: Window) -> float:
        return window.most("transfer_seconds") or window.most("expert_bytes") / (self._options.bandwidth or math.inf)

    def _payback(self, situation: Situation, live: Score, layout: np.ndarray) -> float | None:
        window = situation.window
        # Ranks copy at the same time and a layer waits for its busiest rank, so peaks count on both sides.
        cost = self._move_seconds(window) * arrivals(window.layout, layout).sum((0, 2)).max()
        if not window.usual("token_seconds"):
            cost += _STEPS_PER_PLAN * window.usual("step_seconds")
        unit = unit_seconds(window, live)
        if not (cost and unit):
            return None
        saved = unit * (live.time_per_step - situation.scorer.score(live.traffic, layout).time_per_step)
        return float(cost / saved) if saved > 0 else math.inf


def _changed(planner: Any, **options: float) -> Any:
    twin = copy.deepcopy(planner)
    for name, value in options.items():
        setattr(twin, name, value)
    return twin


def _run(planner: Any, situation: Situation, live: Score, current: np.ndarray) -> Any:
    scorer, traffic, window = situation.scorer, situation.traffic, situation.window
    planner.dispatch, planner.wake_cost, planner.rank_speed = scorer.dispatch, scorer.wake_cost, scorer.speeds
    planner.down_ranks = situation.drained
    plan = planner.plan(traffic.steps, current, total=traffic.total, weights=live.step_time if live.time else None)
    if check_layout(plan.layout, window.experts, allow_empty=True).shape != window.layout.shape:
        raise SchedulerError(f"the plan has shape {plan.layout.shape}, but the ranks have {window.layout.shape}.")
    if not is_ready(plan.layout, window, situation.drained):
        raise SchedulerError("the plan does not use exactly the slots that the ranks have.")
    return plan
