"""The planner as an engine's policy. Every rank runs it alone, so it is a pure function of its arguments."""

import inspect
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from eplb.core import EplbError, InvalidArgumentError

_LIMITS = {"max_moves": int, "max_moves_per_rank": int, "min_gain": float, "move_cost": float}


def is_enabled() -> bool:
    return os.environ.get("EPLB_PLUGIN") == "1"


@contextmanager
def engine_interface(engine: str, tested: str) -> Iterator[None]:
    """Turn whatever goes wrong while we look into the engine into one clear error."""
    try:
        yield
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        raise EplbError(
            f"the eplb plug-in does not fit this {engine}: its interface is missing or has changed "
            f"({type(error).__name__}: {error}). The plug-in was written for {engine} {tested}. "
            "Upgrade eplb, or unset EPLB_PLUGIN to use the engine's own balancer."
        ) from error


def check_parameters(function: Any, *expected: str) -> None:
    found = tuple(inspect.signature(function).parameters)
    if found != expected:
        raise TypeError(f"rebalance_experts takes ({', '.join(found)}) rather than ({', '.join(expected)})")


class Policy:
    """Keeps no earlier windows: a rank that joins later, or a draft model in the same process, would not share them."""

    def __init__(self, engine: str) -> None:
        from eplb.planner import warm_up

        # Engines show only the loggers under their own name.
        self.log = logging.getLogger(f"{engine}.eplb_plugin")
        self.limits = _read_limits()
        # Compile now, at start-up, rather than in the middle of serving.
        warm_up()

    def plan(self, load: Any, ranks: int, slots: int, nodes: int, groups: int | None, live: Any) -> np.ndarray | None:
        """A layout for the tensors `load` and `live`, `[layers, all slots]`; None leaves it to the engine."""
        from eplb.planner import Planner

        counts = load.detach().cpu()
        counts = (counts.double() if counts.is_floating_point() else counts).numpy()
        if counts.ndim == 3:  # a ring, whose unused rows are zero
            used = counts.any(axis=(1, 2))
            counts = counts[used] if used.any() else counts[:1]
        layers, experts = counts.shape[-2:]
        groups = groups if groups and experts % groups == 0 else 1
        nodes = nodes if nodes and ranks % nodes == 0 and groups % nodes == 0 else 1
        current = None if live is None else _fit(live.detach().cpu().numpy(), layers, ranks, slots)
        try:
            plan = Planner(ranks, slots, nodes, groups, **self.limits).plan(counts, current)
        except InvalidArgumentError as error:
            # This follows from the arguments alone, so every rank falls back together.
            self.log.warning("eplb leaves this rebalance to the engine's own planner: %s", error)
            return None
        self.log.info("eplb: balance %.3f to %.3f with %d moves", plan.balance_before, plan.balance_after, plan.moves)
        return np.array(plan.layout, np.int64)


def _fit(live: np.ndarray, layers: int, ranks: int, slots: int) -> np.ndarray | None:
    """The live layout on today's ranks. Elastic scaling adds and removes ranks at the end."""
    if live.ndim != 2 or len(live) != layers or live.shape[1] % slots:
        return None
    current = np.full((layers, ranks * slots), -1)
    current[:, : live.shape[1]] = live[:, : ranks * slots]
    return current.reshape(layers, ranks, slots)


def _read_limits() -> dict[str, Any]:
    limits = {}
    for name, kind in _LIMITS.items():
        variable = f"EPLB_PLUGIN_{name.upper()}"
        if text := os.environ.get(variable):
            try:
                limits[name] = kind(text)
            except ValueError:
                limits[name] = math.nan
            if not 0 <= limits[name] < math.inf:
                whole = "whole " if kind is int else ""
                raise InvalidArgumentError(f"{variable} is {text!r}. Set it to a {whole}number, zero or more.")
    return limits
