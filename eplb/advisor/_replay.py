"""Replaying a trace under each way of balancing it. A layout is scored only on steps after those it was planned for."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np

from eplb.advisor._setup import RankTokens, Setup, blocks, hold_out, step_times
from eplb.advisor._stock import stock_layout
from eplb.core import InvalidArgumentError, arrivals, slots_per_rank
from eplb.formats import Recorded
from eplb.planner import Planner, least_peak, resolve

FEWEST_LIVE_STEPS = 8
# In tokens: about an H20's, which has little arithmetic for its memory bandwidth. Most accelerators' is far higher.
LEAST_WAKE_COST = 30.0
STATIC_ONLY = ("trtllm", "omni")  # engines that load our plans, but have no plug-in

_SPARE_SLOTS = (0, 1, 2)
_THREADS = min(os.cpu_count() or 1, 8)

# The next layout, from a window of steps and the live layout.
_Replan = Callable[[slice, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class ReplayedPlan:
    step: int
    moves: int
    busiest_rank_moves: int


@dataclass(frozen=True, eq=False)
class Outcome:
    """One way of balancing, on the scored steps."""

    # none, static, live, or bound: what no layout can beat. For comparison: engine (its own balancer) and planner
    # (ours as the engine's policy, without our runtime).
    mode: str
    spare_slots: int
    score: RankTokens
    peak_times: np.ndarray  # [steps, layers]: the slowest rank's tokens, plus the replay's cost for each woken slot
    interval: int | None = None
    commits: list[ReplayedPlan] = field(default_factory=list)


class Replay:
    def __init__(
        self, recorded: Recorded, setup: Setup, spare_slots: Sequence[int] = (), intervals: Sequence[int] = ()
    ) -> None:
        steps, _, experts = recorded.counts.shape
        self.recorded, self.timed, self.setup = recorded, recorded.timed, setup.for_steps(recorded.timed)
        self.counts, self.seen, self.unseen = hold_out(recorded.counts, self.timed)
        self.held_out = steps > 1
        self.wake_cost = (self.setup.wake_cost or LEAST_WAKE_COST) if self.timed else 0.0
        self.base_slots = slots_per_rank(experts, setup.ranks, 0)
        self.spare_slots = sorted(set(spare_slots)) or [n for n in _SPARE_SLOTS if self.base_slots + n <= experts]
        slots_per_rank(experts, setup.ranks, self.spare_slots[-1])
        # A sampled recording stands for more steps than it holds, and intervals count those that were served.
        self._served = np.ones(steps) if recorded.weights is None else recorded.weights
        self.served_steps = float(self._served[self.unseen].sum())
        self.intervals: list[int] = []
        if self.timed and steps >= FEWEST_LIVE_STEPS and setup.engine not in STATIC_ONLY:
            rounded = [digit * 10**power for power in range(9) for digit in (1, 2, 5)]
            longest = max(min(self._served[self.seen].sum(), self.served_steps / 2), 1)
            self.intervals = sorted(set(intervals)) or [n for n in rounded if n <= longest][-3:]
            if intervals and self.intervals[-1] >= self.served_steps:
                raise InvalidArgumentError(
                    f"an interval of {self.intervals[-1]} steps never comes round in the {self.served_steps:.0f} steps "
                    "that are scored. Give a shorter one, or record a longer trace."
                )
        self.scored = self.counts[self.unseen]

    @property
    def plans(self) -> int:
        """How often `run` will call `advance`."""
        return len(self.spare_slots) * sum(len(self._windows(interval)) for interval in (None, *self.intervals))

    def run(self, advance: Callable[[], None] = lambda: None) -> list[Outcome]:
        """The first outcome is that of no balancing."""
        # The planner's kernels release the interpreter lock, so threads use the cores without copies of the trace.
        pool, over = ThreadPoolExecutor(_THREADS), threading.Event()

        def tick() -> None:
            if over.is_set():  # by Ctrl-C or an error: do not make the user wait for a long run
                raise CancelledError
            advance()

        try:
            runs = []
            starts = pool.map(self._first_plan, self.spare_slots)
            for spare, (planner, layout) in zip(self.spare_slots, starts, strict=True):
                # Both modes start from the same plan, loaded with the model.
                for interval in (None, *self.intervals):
                    mode, replan = "live" if interval else "static", partial(self._plan, deepcopy(planner))
                    runs.append(pool.submit(self._serve, mode, layout, replan, interval, tick))
                runs.append(pool.submit(self._bound, spare))
            unbalanced = self._serve("none", self.setup.unbalanced(*self.counts.shape[1:]), lambda _, live: live)
            return [unbalanced, *(run.result() for run in runs)]
        finally:
            over.set()
            pool.shutdown(cancel_futures=True)

    def rivals(self, spare: int, interval: int | None) -> list[Outcome]:
        """The engine's own balancer with the same settings, and our planner in its place."""
        setup, slots = self.setup, self.base_slots + spare

        def stock(window: slice, _: np.ndarray | None = None) -> np.ndarray:
            return stock_layout(self._total(window), setup.ranks, slots, setup.nodes, setup.groups)

        def alone(window: slice, live: np.ndarray | None = None) -> np.ndarray:
            # The plug-in remembers no window and knows no wake cost, and vLLM gives it totals only.
            planner = replace(setup, wake_cost=0.0).planner(slots)
            if setup.engine == "sglang":
                return self._plan(planner, window, live)
            return planner.plan(self._total(window), live).layout

        first = stock(self.seen)
        rivals = [self._serve("engine", first, stock)]
        if interval:
            rivals.append(self._serve("engine", first, stock, interval))
            rivals.append(self._serve("planner", alone(self.seen), alone, interval))
        return rivals

    def _weights(self, window: slice) -> np.ndarray | None:
        return None if self.recorded.weights is None else self.recorded.weights[window]

    def _total(self, window: slice) -> np.ndarray:
        return np.tensordot(self._served[window], self.counts[window], 1)

    def _windows(self, interval: int | None) -> list[slice]:
        """The scored steps, cut at each interval."""
        served = self._served[self.unseen]
        window_of_step = (served.cumsum() - served) // (interval or np.inf)
        starts = self.unseen.start + np.flatnonzero(np.diff(window_of_step, prepend=-1))
        return [slice(*ends) for ends in pairwise([*starts.tolist(), self.unseen.stop])]

    def _plan(self, planner: Planner, window: slice, live: np.ndarray | None) -> np.ndarray:
        counts = self.counts[window]
        return planner.plan(counts, live, weights=step_times(counts, self._weights(window))).layout

    def _first_plan(self, spare: int) -> tuple[Planner, np.ndarray]:
        planner = self.setup.planner(self.base_slots + spare)
        return planner, self._plan(planner, self.seen, None)

    def _bound(self, spare: int) -> Outcome:
        _, layers, experts = self.counts.shape
        site = resolve(self.setup.planner(self.base_slots + spare), layers, experts)

        def least(wake_cost: float) -> np.ndarray:
            costs = (block + wake_cost * (block > 0) for _, block in blocks(self.scored))
            peaks = [least_peak(cost, cost.sum(-1), site, np.full(layers, self.base_slots + spare)) for cost in costs]
            return np.concatenate(peaks) / self.setup.ranks

        score = RankTokens(least(0), self.scored.sum(-1) / self.setup.ranks, None, self._weights(self.unseen))
        return Outcome("bound", spare, score, least(self.wake_cost) if self.setup.wake_cost else score.peaks)

    def _serve(
        self,
        mode: str,
        layout: np.ndarray,
        replan: _Replan,
        interval: int | None = None,
        advance: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """Each window is served by the plan that was made from the window before it."""
        windows, scores, times, commits = self._windows(interval), [], [], []
        for earlier, window in zip([None, *windows], windows, strict=False):
            if earlier is not None:
                previous, layout = layout, replan(earlier, layout)
                if (per_rank := arrivals(previous, layout).sum(axis=(0, 2))).any():
                    commits.append(ReplayedPlan(window.start, int(per_rank.sum()), int(per_rank.max())))
            scores.append(self.setup.score(self.counts[window], layout, self._weights(window)))
            times.append(self.setup.peak_times(self.counts[window], layout, self.wake_cost))
            advance()
        score = RankTokens(
            np.concatenate([part.peaks for part in scores]),
            np.concatenate([part.means for part in scores]),
            np.sum([np.asarray(part.rank_tokens) for part in scores], axis=0),
            self._weights(self.unseen),
        )
        return Outcome(mode, layout.shape[2] - self.base_slots, score, np.concatenate(times), interval, commits)
