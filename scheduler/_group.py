"""What the scheduler has learnt of one group of ranks. It starts afresh at a restart or a regroup."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from eplb.core import EplbError
from eplb.scheduler._options import Options
from eplb.scheduler._score import Score, Scorer, unit_seconds
from eplb.scheduler._speeds import RankSpeeds
from eplb.scheduler._state import JobState
from eplb.scheduler._traffic import LargeSteps, Traffic
from eplb.scheduler._windows import Window, name_ranks
from eplb.scheduler._worth import Proposer, Situation

log = logging.getLogger("eplb.scheduler")


class RankGroup:
    def __init__(self, state: JobState, window: Window, options: Options, make_planner: Callable[..., Any]) -> None:
        self._state, self._options, self._make_planner = state, options, make_planner
        self.traffic: Traffic = window.traffic  # the newest that had tokens, as plans are made for it
        self._first = window
        self._unbalanced = window.layout
        self._proposer: Proposer | None = None
        self._speeds = RankSpeeds(window.ranks)
        self._large_steps = LargeSteps()

    def reported(self, window: Window) -> bool:
        ours, theirs = ((w.instance, w.key.epoch, w.layout.shape, w.experts) for w in (self._first, window))
        return ours == theirs

    @property
    def proposer(self) -> Proposer:
        self._proposer = self._proposer or Proposer(self._first, self._options, self._make_planner)
        return self._proposer

    def drop_planner(self) -> None:
        self._proposer = None

    @property
    def scorer(self) -> Scorer:
        """An operator's options win over what the ranks say."""
        given, report = self._options.planner, self._first.first
        speeds = given.get("rank_speed", self._state.rank_speeds or None)
        if speeds is not None and len(speeds) != self._first.ranks:
            raise EplbError(f"rank_speed has {len(speeds)} values for {self._first.ranks} ranks. Correct or drop it.")
        return Scorer(
            given.get("dispatch", report.dispatch),
            report.nodes,
            given.get("wake_cost", report.wake_cost),
            None if speeds is None else tuple(np.divide(speeds, max(speeds)).tolist()),
        )

    def situation(self, window: Window) -> Situation:
        return Situation(window, self.traffic, self.scorer, self._state.wishes.drained)

    def observe(self, window: Window, *, learn: bool) -> None:
        """Show a window that has tokens in the job's figures. With `learn`, plans are judged by it and made for it."""
        state = self._state
        if not window.part and "rank_speed" not in self._options.planner:
            self._observe_speeds(window)
        scorer = self.scorer
        live = scorer.score(window.traffic, window.layout)
        state.balance_observed, (state.balance_by_phase, state.time_by_phase) = live.balance, live.by_phase()
        mean = live.rank_work.sum() / (window.ranks - len(window.empty_ranks))
        state.rank_loads = tuple((live.rank_work / mean).tolist())
        if not window.part:  # its steps come again with the whole window
            self._add_saving(window, live)
        if learn:
            self.traffic = self._large_steps.spread(window.traffic)
            state.track.observe(self.traffic, window.layout, scorer)

    def _observe_speeds(self, window: Window) -> None:
        self._speeds.observe(window)
        speeds = self._speeds.speeds
        before, after = (np.flatnonzero(np.less(each, 1)).tolist() for each in (self._state.rank_speeds, speeds))
        if after != before:
            news = f"planning for less work on {name_ranks(after)}, being slow" if after else "no rank is slow any more"
            log.warning("job %s: %s", self._state.name, news)
        self._state.rank_speeds = speeds

    def _add_saving(self, window: Window, live: Score) -> None:
        state = self._state
        # A drain changes how many slots there are, which is not balancing's doing.
        if not np.array_equal(self._unbalanced < 0, window.layout < 0):
            self._unbalanced = window.layout
        unbalanced = self.scorer.score(window.traffic, self._unbalanced).time
        state.saved_share = 1 - live.time / unbalanced
        if unit := unit_seconds(window, live):
            state.seconds_saved = (state.seconds_saved or 0.0) + unit * (unbalanced - live.time)
            state.saved_is_estimate = not window.usual("token_seconds")
