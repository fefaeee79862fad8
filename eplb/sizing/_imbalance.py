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

from eplb.core import InvalidArgumentError, ModelShape, contiguous_layout, mean_over_peak, rank_load
from eplb.sizing._network import Amount

# How far an expert's load strays from what a stock balancer planned for, as a share of the mean load. The first is
# fitted; the second is what a plan for one of the SGLang team's recorded decode loads leaves on another.
PREFILL_DRIFT = 0.65
DECODE_DRIFT = 0.085

_PLANNED_WINDOWS = 8
_JUDGED_STEPS = 32


class Skew(NamedTuple):
    """The systematic excess, and the balance to report with it."""

    excess: float = 0.0
    balance: float = 1.0

    @classmethod
    def assumed(cls, excess: float) -> "Skew":
        return cls(excess, 1 / (1 + excess))


def chance_excess(model: ModelShape, ranks: int, pairs_per_rank: Amount) -> Amount:
    """From counting noise alone. A token's experts are distinct, which damps it."""
    return _largest_of(ranks) * np.sqrt((1 - model.top_k / model.experts) / pairs_per_rank)


def drift_excess(model: ModelShape, ranks: int, drift: float) -> float:
    """The more experts a rank holds, the more their drifts cancel."""
    return _largest_of(ranks) * drift * math.sqrt(min(ranks / model.experts, 1))


@cache
def _largest_of(count: int) -> float:
    """The expected largest of `count` standard normal values, by Blom's approximation."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


@dataclass(frozen=True, eq=False)
class RecordedLoad:
    """A load cut in two, so that a plan is judged on steps that it has not seen. Totals serve as both parts."""

    model: ModelShape
    planned: np.ndarray
    judged: np.ndarray
    steps: int

    @classmethod
    def of(cls, load: np.ndarray, model: ModelShape, name: str = "the load") -> "RecordedLoad":
        counts = _moe_layers(load, model, name)
        counts = counts[counts.any((1, 2))]
        if len(counts) == 0:
            raise InvalidArgumentError(f"{name} has no token in any MoE layer of {model.name}. Record it again.")
        earlier, later = counts[: max(len(counts) // 2, 1)], counts[len(counts) // 2 :]
        windows = np.array_split(earlier, min(len(earlier), _PLANNED_WINDOWS))
        judged = later[:: math.ceil(len(later) / _JUDGED_STEPS)]
        return cls(model, np.stack([window.sum(0) for window in windows]), judged, len(counts))

    def skews(self, ranks: int, slots: int) -> tuple[Skew, Skew]:
        """With the experts in order, and with our plan."""
        if ranks == 1:
            return Skew(), Skew()
        from eplb.planner import Planner  # numba is slow to load, and only a load needs it

        in_order = contiguous_layout(self.judged.shape[1], self.model.experts, ranks, slots)
        return self._judge(in_order), self._judge(Planner(ranks, slots).plan(self.planned).layout)

    def _judge(self, layout: np.ndarray) -> Skew:
        loads = rank_load(self.judged, layout)
        loads = loads[loads.any(-1)]
        mean = loads.mean(-1)
        excess, chance = float((loads.max(-1) / mean).mean()) - 1, 0.0
        if self.steps > 1 and not (self.judged % 1).any():
            # The recorded steps had their own size. Take their chance out; the step that is priced brings its own.
            chance = float(np.mean(chance_excess(self.model, layout.shape[1], mean)))
        return Skew(math.sqrt(max(excess**2 - chance**2, 0.0)), mean_over_peak(loads))


def _moe_layers(load: np.ndarray, model: ModelShape, name: str) -> np.ndarray:
    _, layers, experts = load.shape
    if experts == model.experts:
        if layers == model.moe_layers:
            return load
        # Engines may record the dense layers too, and a draft layer at the end.
        if layers in (model.layers, model.layers + 1):
            for layer in sorted(set(range(model.layers)) - set(model.moe_layer_ids)):
                if load[:, layer].any():
                    raise InvalidArgumentError(
                        f"{name} has tokens in layer {layer}, which is dense in {model.name}. "
                        "Give a load that was recorded from this model."
                    )
            return load[:, list(model.moe_layer_ids)]
        if layers == model.moe_layers + 1:
            return load[:, :-1]
    dense = f" (or {model.layers} with the dense ones)" * (model.layers > model.moe_layers)
    raise InvalidArgumentError(
        f"{name} has {layers} layers of {experts} experts, but {model.name} has {model.moe_layers} MoE layers{dense} "
        f"of {model.experts} experts. Give a load that was recorded from this model."
    )
