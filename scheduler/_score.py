"""How long a layout keeps the ranks busy. Time is counted in tokens until `unit_seconds` converts it."""

from dataclasses import dataclass

import numpy as np

from eplb.core import rank_load
from eplb.scheduler._traffic import Traffic
from eplb.scheduler._windows import Window
from eplb.wire import PHASES

# Of a step, where the engine does not time its experts. Attention and communication take the rest.
EXPERT_SHARE = 0.5


@dataclass(frozen=True)
class Score:
    """One layout on a window's weighted steps."""

    traffic: Traffic
    step_balance: np.ndarray  # [steps]
    step_time: np.ndarray  # [steps] each layer's busiest rank, summed, times the step's weight
    ideal_time: float  # of the whole window at perfect balance
    rank_work: np.ndarray  # [ranks] in the whole window, at normal speed

    @property
    def time(self) -> float:
        return float(self.step_time.sum())

    @property
    def time_per_step(self) -> float:
        return self.time / float(self.traffic.weights.sum())

    @property
    def balance(self) -> float:
        return float(self.step_balance @ self.step_time) / self.time if self.time else 1.0

    def by_phase(self) -> tuple[dict[str, float], dict[str, float]]:
        """The balance of each phase that the window had, and its share of the time."""
        times = {phase: self.step_time * (self.traffic.phases == code) for code, phase in enumerate(PHASES, 1)}
        seen = {phase: time for phase, time in times.items() if time.any()}
        return (
            {phase: float(self.step_balance @ time / time.sum()) for phase, time in seen.items()},
            {phase: float(time.sum()) / self.time for phase, time in seen.items()},
        )


@dataclass(frozen=True)
class Scorer:
    """The engine's replica rule, and the costs that the planner is given too."""

    dispatch: str
    nodes: int
    wake_cost: float
    speeds: tuple[float, ...] | None

    def score(self, traffic: Traffic, layout: np.ndarray) -> Score:
        work = rank_load(traffic.steps, layout, self.dispatch, self.nodes, self.wake_cost)  # [steps, layers, ranks]
        speeds = np.ones(layout.shape[1]) if self.speeds is None else np.array(self.speeds)
        peak, ideal = (work / speeds).max(-1), work.sum(-1) / speeds[(layout >= 0).any((0, 2))].sum()
        busy = peak > 0  # a layer without tokens says nothing of balance
        balance = (ideal / np.where(busy, peak, 1)).sum(1) / np.maximum(busy.sum(1), 1)
        weights = traffic.weights
        return Score(traffic, balance, weights * peak.sum(1), float(weights @ ideal.sum(1)), weights @ work.sum(1))


def unit_seconds(window: Window, live: Score) -> float:
    """The seconds in one unit of a score's time, or 0 while nothing is known."""
    if not live.time:
        return 0.0
    if per_token := window.usual("token_seconds"):
        # The measured time per token includes the slots' waking, which a score counts apart.
        tokens = float(live.traffic.weights @ live.traffic.steps.sum((1, 2)))
        return per_token * tokens / float(live.rank_work.sum())
    return EXPERT_SHARE * window.usual("step_seconds") / live.time_per_step
