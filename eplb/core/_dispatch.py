"""The load that a layout gives each rank, under the rule by which an engine chooses between replicas."""

import numbers
from importlib import import_module

import numpy as np
from numpy.typing import ArrayLike

from eplb.core._errors import InvalidArgumentError
from eplb.core._layout import check_layout, check_load, node_of_ranks, replica_counts

DISPATCH_RULES = ("even", "split", "nearest")


def check_dispatch(dispatch: object) -> None:
    if not (isinstance(dispatch, str) and dispatch in DISPATCH_RULES):
        raise InvalidArgumentError(f"dispatch is {dispatch!r:.60}; expected 'even', 'split' or 'nearest'.")


def rank_load(
    load: np.ndarray, layout: np.ndarray, dispatch: str = "even", nodes: int = 1, wake_cost: float = 0.0
) -> np.ndarray:
    """`[..., layers, ranks]` from load `[..., layers, experts]`: tokens, plus `wake_cost` for each slot that has any.

    Slots of -1 get nothing. Only "nearest" reads `nodes`, and only "split" loads the planner's kernels.
    """
    check_dispatch(dispatch)
    if dispatch == "split":
        return import_module("eplb.planner").split_load(load, layout, wake_cost)
    of_slot = np.arange(len(layout))[:, None, None], layout
    if dispatch == "nearest":
        shares = nearest_shares(layout, nodes)
    else:
        shares = (layout >= 0) / np.maximum(replica_counts(layout, load.shape[-1]), 1)[of_slot]
    tokens = load[..., of_slot[0], of_slot[1]] * shares
    return (tokens + wake_cost * (tokens > 0) if wake_cost else tokens).sum(-1)


def nearest_shares(layout: np.ndarray, nodes: int) -> np.ndarray:
    """`[layers, ranks, slots]`: the share of its expert's tokens that each slot gets under SGLang's rule.

    Every rank sends alike. It uses its own replica, else the first on its node, else all of them evenly. If its node
    has all the replicas, it also uses them evenly.
    """
    node = node_of_ranks(layout.shape[1], nodes)
    used = np.nonzero(layout >= 0)
    key = used[0] * (int(layout.max()) + 1) + layout[used]
    order = np.argsort(key, kind="stable")  # by layer, expert, rank and slot
    key, rank = key[order], used[1][order]
    first = np.diff(key, prepend=-1) != 0
    first_on_node = first | (np.diff(node[rank], prepend=-1) != 0)
    first_on_rank = first | (np.diff(rank, prepend=-1) != 0)
    expert, expert_on_node = first.cumsum() - 1, first_on_node.cumsum() - 1
    on_several_nodes = np.bincount(expert, first_on_node)[expert] > 1
    neighbours = np.bincount(node)[node[rank]] - np.bincount(expert_on_node, first_on_rank)[expert_on_node]
    senders = first_on_rank + first_on_node * on_several_nodes * neighbours
    undecided = len(node) - np.bincount(expert, senders)
    shares = np.zeros(layout.shape)
    shares[used[0][order], rank, used[2][order]] = (senders + (undecided / np.bincount(expert))[expert]) / len(node)
    return shares


def mean_over_peak(ranks: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Balance of rank loads `[..., ranks]`, with `weights` along the first axis. Rows without tokens are left out."""
    peak = ranks.max(-1)
    weight = (peak > 0) * (1.0 if weights is None else np.reshape(weights, (-1,) + (1,) * (peak.ndim - 1)))
    counted = weight > 0
    return float(np.average(ranks.mean(-1)[counted] / peak[counted], weights=weight[counted])) if counted.any() else 1.0


def balance(load: ArrayLike, layout: ArrayLike, *, dispatch: str = "even", nodes: int = 1) -> float:
    """Mean rank load over peak rank load, per step and layer, then averaged; 1 is perfect.

    `load` is `[layers, experts]` or `[steps, layers, experts]`, and `layout` is `[layers, ranks, slots]`.
    A slot of -1 is empty, and a rank with only such slots is down. `dispatch` is how replicas share an expert's tokens:
    "even", "split" as `eplb.split` does, or "nearest" as SGLang does on `nodes` runs of consecutive ranks.
    """
    counts = check_load(load)
    ids = check_layout(layout, counts.shape[-1], allow_twice=True, allow_empty=True)
    if len(ids) != counts.shape[1]:
        raise InvalidArgumentError(f"load has {counts.shape[1]} layers but layout has {len(ids)}.")
    if isinstance(nodes, bool) or not (isinstance(nodes, numbers.Integral) and 1 <= nodes <= ids.shape[1]):
        raise InvalidArgumentError(
            f"nodes is {nodes!r:.60}; expected a whole number from 1 to the {ids.shape[1]} ranks."
        )
    if counts.max() > 1e100:  # balance has no unit, and sums of such counts overflow
        counts = counts / counts.max()
    return mean_over_peak(rank_load(counts, ids, dispatch, nodes)[..., (ids >= 0).any((0, 2))])
