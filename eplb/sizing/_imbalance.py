"""How much more than the mean the busiest rank gets: its *excess*, so that 0 is perfect balance.

Part of it is systematic: popular experts, and traffic that strays from what the layout was planned for. The rest is
the chance of which tokens share a step, which shrinks as steps grow. The two are independent and add in quadrature.
"""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from eplb.models import ModelShape
from eplb.sizing._network import Amount
from eplb.sizing._parallel import Deployment

# How far an expert's load strays from what a stock balancer planned for, as a share of the mean load. The first is
# fitted by benchmarks/fit_sizing.py; the second is what a plan for one of the SGLang team's recorded decode
# loads leaves on another.
PREFILL_DRIFT = 0.76
DECODE_DRIFT = 0.085


class Skew(NamedTuple):
    """The systematic excess, and the balance to report with it."""

    excess: float = 0.0
    balance: float = 1.0

    @classmethod
    def assumed(cls, excess: float) -> "Skew":
        return cls(excess, 1 / (1 + excess))

    @classmethod
    def of(
        cls,
        model: ModelShape,
        ranks: int,
        peaks: np.ndarray,
        means: np.ndarray,
        sampled: bool,
        weights: np.ndarray | None,
    ) -> "Skew":
        """From the tokens `[steps, layers]` of the busiest and the mean rank. A step stands for `weights` others."""
        times = np.ones(len(means)) if weights is None else weights * means.sum(1)
        busy = means > 0
        peaks, means, times = peaks[busy], means[busy], np.broadcast_to(times[:, None], busy.shape)[busy]
        excess = max(float(np.average(peaks / means, weights=times)) - 1, 0.0)
        # Recorded steps had their own size. Take their chance out; the step that is priced brings its own.
        counted = sampled and np.allclose(means * ranks, (means * ranks).round())
        chance = float(np.average(chance_excess(model, ranks, means), weights=times)) if counted else 0.0
        return cls(math.sqrt(max(excess**2 - chance**2, 0.0)), float(np.average(means / peaks, weights=times)))


def chance_excess(model: ModelShape, ranks: int, pairs_per_rank: Amount) -> Amount:
    """From counting noise alone. A token's experts are distinct, which damps it."""
    return largest_of(ranks) * np.sqrt((1 - model.top_k / model.experts) / pairs_per_rank)


def drift_excess(model: ModelShape, ranks: int, drift: float) -> float:
    """The more experts a rank holds, the more their drifts cancel."""
    return largest_of(ranks) * drift * math.sqrt(min(ranks / model.experts, 1))


@cache
def largest_of(count: int) -> float:
    """The expected largest of `count` standard normal values, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


@dataclass(frozen=True, eq=False)
class RecordedLoad:
    counts: np.ndarray  # [steps, MoE layers, experts]
    timed: bool  # False when each step is the total of a whole recording
    weights: np.ndarray | None = None  # how many served steps each stands for

    def skews(self, deployment: Deployment, spare_slots: int) -> tuple[Skew, Skew]:
        """Without balancing, and with the static plan that `eplb advise` makes."""
        model, ranks = deployment.model, deployment.parallel.ep
        if ranks == 1:
            return Skew(), Skew()
        from eplb.advisor import Setup, judge  # numba is slow to load, and only a load needs it

        setup = Setup(
            ranks, deployment.expert_nodes, model.groups, deployment.settings.engine.name, deployment.wake_cost
        )
        before, after = (
            Skew.of(model, ranks, score.peaks, score.means, self.timed, score.weights)
            for score in judge(self.counts, self.timed, setup, spare_slots, self.weights)
        )
        return before, after
