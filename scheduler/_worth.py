"""Whether a plan is worth its moves: by the time that it saves, and by how earlier predictions turned out."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from eplb.core import SchedulerError, arrivals, check_layout, mean_over_peak, rank_load
from eplb.scheduler._options import Options
from eplb.scheduler._windows import Window

_KEPT_SHARE = 0.25  # a plan has missed when it keeps less of its predicted gain than this
_FREE_MISSES = 1  # one miss is what any shift in traffic causes
_MAX_TRIALS = 4
_CLEARLY_MORE = 3.0


@dataclass(frozen=True)
class Proposal:
    before: np.ndarray
    after: np.ndarray
    moves: int
    balance_before: float
    balance_after: float
    balance_bound: float
    payback_steps: float | None  # until the compute saved equals the time spent copying; None if either is unknown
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


class Proposer:
    """One job's planner, with moves priced by what the ranks have measured."""

    def __init__(self, window: Window, options: Options, make_planner: Callable[..., Any]) -> None:
        shape = (window.ranks, window.slots, window.first.nodes, window.first.groups)
        self._planner = make_planner(*shape, **options.planner_keywords(window.layers))
        self._options, self._least_price = options, self._planner.move_cost

    def propose(self, window: Window, *, forced: bool = False) -> Proposal:
        """A forced plan ignores the least gain and the measured cost, and leaves the planner's memory alone."""
        bandwidth = self._options.bandwidth or math.inf
        per_move = window.most("transfer_seconds") or window.most("expert_bytes") / bandwidth
        per_token = window.most("token_seconds")
        planner, price = self._planner, 0.0
        if forced:
            planner = copy.deepcopy(planner)
            planner.min_gain = 0.0
        elif per_token:
            # A dear copy should buy a smaller plan that pays, not a large one that is turned down.
            layer_seconds = per_token * window.steps.sum(-1).mean() / window.ranks
            price = min(per_move / (layer_seconds * self._options.payback_steps), 1e6)
        planner.move_cost = max(price, self._least_price)
        steps, total = window.steps, window.total
        began = time.perf_counter()  # only reported; no decision depends on it
        plan = planner.plan(steps, window.layout, total=total)
        seconds = time.perf_counter() - began
        if check_layout(plan.layout, window.experts).shape != window.layout.shape:
            raise SchedulerError(f"the plan has shape {plan.layout.shape}, but the ranks have {window.layout.shape}.")
        return Proposal(
            before=window.layout,
            after=plan.layout,
            moves=int(plan.moves),
            balance_before=float(plan.balance_before),
            balance_after=float(plan.balance_after),
            balance_bound=float(plan.balance_bound),
            payback_steps=_payback(window, plan.layout, per_move / per_token) if per_move and per_token else None,
            dear=price > self._least_price,
            required=bool(plan.moves and plan.gain < planner.min_gain),
            planner_seconds=seconds,
        )


def _payback(window: Window, layout: np.ndarray, tokens_per_move: float) -> float:
    # Ranks copy at the same time and a layer waits for its busiest rank, so peaks count on both sides.
    cost = tokens_per_move * arrivals(window.layout, layout).sum((0, 2)).max()
    before, after = (rank_load(window.steps, ids).max(-1).mean(0).sum() for ids in (window.layout, layout))
    return float(cost / (before - after)) if before > after else math.inf


class TrackRecord:
    """Compares each predicted gain with what the two layouts give on a later window.

    After misses in a row, plans are tried on paper until they have held on the next windows. That is the back-off.
    It has no timer, so it ends as soon as traffic is worth following again.
    """

    def __init__(self) -> None:
        self.gain_predicted: float | None = None
        self.gain_observed: float | None = None
        self.misses = 0
        self._watched: tuple[Proposal, bool] | None = None
        self._missed_gains = (0.0, 0.0)
        self._trials_passed = 0

    def watch(self, proposal: Proposal, *, sent: bool) -> None:
        self._watched = None if proposal.required else (proposal, sent)

    def observe(self, window: Window) -> None:
        if self._watched is None:
            return
        proposal, sent = self._watched
        if sent and arrivals(window.layout, proposal.after).any():
            return  # still on its way
        before, after = (mean_over_peak(rank_load(window.steps, ids)) for ids in (proposal.before, proposal.after))
        self._watched, self.gain_predicted, self.gain_observed = None, proposal.gain, after - before
        held = after - before >= _KEPT_SHARE * proposal.gain
        self._trials_passed = self._trials_passed + 1 if held and not sent else 0
        if sent:
            self.misses = 0 if held else self.misses + 1
            self._missed_gains = (self._missed_gains[1], proposal.gain)

    def trials_needed(self, gain: float) -> int:
        """On how many more windows plans must hold on paper before one that predicts `gain` is sent."""
        # Far more gain than the plans that missed is a real shift, not more of the same noise.
        if gain > _CLEARLY_MORE * min(self._missed_gains):
            return 0
        return max(min(self.misses - _FREE_MISSES, _MAX_TRIALS) - self._trials_passed, 0)
