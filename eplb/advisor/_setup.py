"""The one planner set-up behind `plan`, `advise` and `size`, so that the three give one answer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from eplb.core import check_choice, contiguous_layout, rank_load, slots_per_rank
from eplb.planner import Planner

# How each engine shares an expert's tokens between its replicas, at its default settings.
DISPATCH_OF = {
    "vllm": "even",
    "sglang": "nearest",
    "trtllm": "even",
    "vllm-ascend": "even",
    "omni": "even",
    "eplb": "even",
}
_BLOCK = 64  # steps scored at once, which bounds memory


@dataclass(frozen=True)
class Setup:
    """Where the experts run. Whatever is None is left to the engine or the planner."""

    ranks: int
    nodes: int = 1
    groups: int = 1
    engine: str | None = None
    wake_cost: float = 0.0  # the time to read one expert's weights, in tokens
    dispatch: str | None = None
    group_locality: bool | None = None

    def __post_init__(self) -> None:
        if self.engine is not None:
            check_choice("engine", self.engine, DISPATCH_OF)

    @property
    def rule(self) -> str:
        """The rule by which replicas share tokens."""
        return self.dispatch or DISPATCH_OF.get(self.engine or "", "even")

    def planner(self, slots: int, **options: Any) -> Planner:
        shared: dict[str, Any] = {"group_locality": self.group_locality, "wake_cost": self.wake_cost}
        return Planner(self.ranks, slots, self.nodes, self.groups, **shared, **options)

    def unbalanced(self, layers: int, experts: int) -> np.ndarray:
        """The layout of an engine without a balancer."""
        return contiguous_layout(layers, experts, self.ranks, slots_per_rank(experts, self.ranks, 0))

    def score(self, counts: np.ndarray, layout: np.ndarray) -> "Score":
        loads = [rank_load(block, layout) for block in blocks(counts)]
        peaks = np.concatenate([load.max(-1) for load in loads])
        return Score(peaks, counts.sum(-1) / self.ranks, np.sum([load.sum(0) for load in loads], axis=0))


@dataclass(frozen=True, eq=False)
class Score:
    """The tokens that the ranks got."""

    peaks: np.ndarray  # [steps, layers]: of the busiest rank
    means: np.ndarray  # [steps, layers]
    rank_tokens: np.ndarray | None = None  # [layers, ranks], over all steps

    @property
    def balance(self) -> float:
        busy = self.peaks > 0
        return float((self.means[busy] / self.peaks[busy]).mean()) if busy.any() else 1.0


def hold_out(counts: np.ndarray, timed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The steps that a first plan is made from, and the later ones that score it. A single step serves as both.

    Unless `timed`, each step is the total of a whole recording.
    """
    if not timed:  # totals of unequal length would otherwise count by their length
        tokens = counts.sum(axis=(1, 2), keepdims=True)
        counts = counts * (tokens.mean() / tokens)
    seen = max(len(counts) // (4 if timed else 2), 1)
    return counts[:seen], counts[seen if len(counts) > 1 else 0 :]


def judge(counts: np.ndarray, timed: bool, setup: Setup, spare_slots: int) -> tuple[Score, Score]:
    """Without balancing, and with one static plan, on steps `[steps, layers, experts]` that the plan has not seen."""
    _, layers, experts = counts.shape
    seen, scored = hold_out(counts, timed)
    layout = setup.planner(slots_per_rank(experts, setup.ranks, spare_slots)).plan(seen).layout
    return setup.score(scored, setup.unbalanced(layers, experts)), setup.score(scored, layout)


def blocks(counts: np.ndarray) -> Iterator[np.ndarray]:
    return (counts[start : start + _BLOCK].astype(np.float64) for start in range(0, len(counts), _BLOCK))
