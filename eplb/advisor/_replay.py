"""Replaying a trace under each way of balancing it. A layout is scored only on steps after those it was planned for."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np

from eplb.core import InvalidArgumentError, arrivals, contiguous_layout, rank_load, slots_per_rank
from eplb.planner import Planner, least_peak, resolve

FEWEST_LIVE_STEPS = 8
_SPARE_SLOTS = (0, 1, 2)
_THREADS = min(os.cpu_count() or 1, 8)
_BLOCK = 64  # steps scored at once, which bounds memory


@dataclass(frozen=True)
class ReplayedPlan:
    step: int
    moves: int
    busiest_rank_moves: int


@dataclass(frozen=True, eq=False)
class Outcome:
    """One way of balancing, on the scored steps."""

    mode: str  # none, static, live, or bound: what no layout can beat
    spare_slots: int
    peaks: np.ndarray  # [steps, layers]: the busiest rank's tokens
    rank_tokens: np.ndarray | None = None  # [layers, ranks]
    interval: int | None = None
    commits: list[ReplayedPlan] = field(default_factory=list)


class Replay:
    def __init__(
        self,
        counts: np.ndarray,
        timed: bool,
        ranks: int,
        nodes: int = 1,
        groups: int = 1,
        spare_slots: Sequence[int] = (),
        intervals: Sequence[int] = (),
    ) -> None:
        """`counts` is `[steps, layers, experts]`. Unless `timed`, each step is the total of a whole recording."""
        steps, _, experts = counts.shape
        # Totals of unequal length would otherwise count by their length.
        self.counts = counts if timed else counts / counts.sum(axis=(1, 2), keepdims=True)
        self.timed, self.ranks, self.nodes, self.groups = timed, ranks, nodes, groups
        self.base_slots = slots_per_rank(experts, ranks, 0)
        self.spare_slots = sorted(set(spare_slots)) or [n for n in _SPARE_SLOTS if self.base_slots + n <= experts]
        slots_per_rank(experts, ranks, self.spare_slots[-1])
        self.seen = max(steps // (4 if timed else 2), 1)  # steps that the first plan is made from
        self.held_out = steps > 1
        self.first_scored = self.seen if self.held_out else 0
        self.intervals: list[int] = []
        if timed and steps >= FEWEST_LIVE_STEPS:
            rounded = [digit * 10**power for power in range(9) for digit in (1, 2, 5)]
            self.intervals = sorted(set(intervals)) or [n for n in rounded if n <= self.seen][-3:]
            if self.intervals[-1] >= steps - self.seen:
                raise InvalidArgumentError(
                    f"an interval of {self.intervals[-1]} steps never comes round in the {steps - self.seen} steps "
                    "that are scored. Give a shorter one, or record a longer trace."
                )
        self.scored = self.counts[self.first_scored :]
        self.means = self.scored.sum(-1) / ranks

    @property
    def groups_stay_on_nodes(self) -> bool:
        return resolve(self._planner(self.spare_slots[0]), *self.counts.shape[1:]).local

    @property
    def plans(self) -> int:
        """How often `run` will call `advance`."""
        live = sum(-(-len(self.scored) // interval) for interval in self.intervals)
        return len(self.spare_slots) * (1 + live)

    def run(self, advance: Callable[[], None] = lambda: None) -> list[Outcome]:
        """The first outcome is that of no balancing."""
        _, layers, experts = self.counts.shape
        engines_own = contiguous_layout(layers, experts, self.ranks, self.base_slots)
        # The planner's kernels release the interpreter lock, so threads use the cores without copies of the trace.
        pool, over = ThreadPoolExecutor(_THREADS), threading.Event()

        def tick() -> None:
            if over.is_set():  # by Ctrl-C or an error: do not make the user wait for a long run
                raise CancelledError
            advance()

        try:
            runs = []
            for spare, start in zip(self.spare_slots, pool.map(self._first_plan, self.spare_slots), strict=True):
                runs += [pool.submit(self._balance, *start, interval, tick) for interval in (None, *self.intervals)]
                runs.append(pool.submit(self._bound, spare))
            return [Outcome("none", 0, *_serve(self.scored, engines_own)), *(run.result() for run in runs)]
        finally:
            over.set()
            pool.shutdown(cancel_futures=True)

    def balance(self, outcome: Outcome, axis: int | None = None) -> np.ndarray:
        """Mean over peak for each step and layer with tokens, averaged; for each step with `axis=1`."""
        busy = outcome.peaks > 0
        return (self.means / np.where(busy, outcome.peaks, 1)).sum(axis) / busy.sum(axis)

    def _planner(self, spare: int) -> Planner:
        return Planner(self.ranks, self.base_slots + spare, self.nodes, self.groups)

    def _bound(self, spare: int) -> Outcome:
        _, layers, experts = self.counts.shape
        site, slots = resolve(self._planner(spare), layers, experts), np.full(layers, self.base_slots + spare)
        peaks = [least_peak(block, block.sum(-1), site, slots) for block in _blocks(self.scored)]
        return Outcome("bound", spare, np.concatenate(peaks) / self.ranks)

    def _first_plan(self, spare: int) -> tuple[Planner, np.ndarray]:
        planner = self._planner(spare)
        return planner, planner.plan(self.counts[: self.seen]).layout

    def _balance(
        self, planner: Planner, layout: np.ndarray, interval: int | None, advance: Callable[[], None]
    ) -> Outcome:
        """Both modes start from the same plan, loaded with the model; live balancing then plans at each interval."""
        planner, spare = deepcopy(planner), planner.slots_per_rank - self.base_slots
        length = interval or len(self.scored)
        served, commits = [], []
        for step in range(self.first_scored, len(self.counts), length):
            if step > self.first_scored:
                previous, layout = layout, planner.plan(self.counts[step - length : step], layout).layout
                if (per_rank := arrivals(previous, layout).sum(axis=(0, 2))).any():
                    commits.append(ReplayedPlan(step, int(per_rank.sum()), int(per_rank.max())))
            served.append(_serve(self.counts[step : step + length], layout))
            advance()
        peaks, tokens = zip(*served, strict=True)
        mode = "live" if interval else "static"
        return Outcome(mode, spare, np.concatenate(peaks), np.sum(tokens, axis=0), interval, commits)


def _blocks(counts: np.ndarray) -> Iterator[np.ndarray]:
    return (counts[start : start + _BLOCK].astype(np.float64) for start in range(0, len(counts), _BLOCK))


def _serve(counts: np.ndarray, layout: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ranks = [rank_load(block, layout) for block in _blocks(counts)]
    return np.concatenate([block.max(-1) for block in ranks]), np.sum([block.sum(0) for block in ranks], axis=0)
