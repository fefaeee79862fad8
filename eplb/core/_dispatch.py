"""The rules by which engines choose between an expert's replicas."""

from typing import NamedTuple

import numpy as np

from eplb.core._layout import node_of_ranks

DISPATCH_RULES = ("even", "split", "nearest")


class _Replicas(NamedTuple):
    """SGLang's rule, with one entry for each filled slot, ordered by layer, expert, rank and slot.

    A rank uses its own replica, else the first on its node, else any. If its node has all of them, it also uses any.
    """

    layer: np.ndarray
    rank: np.ndarray
    slot: np.ndarray
    first: np.ndarray  # of its expert
    first_on_node: np.ndarray
    serves_rank: np.ndarray
    serves_node: np.ndarray  # its ranks that have no replica

    @classmethod
    def of(cls, layout: np.ndarray, node: np.ndarray) -> "_Replicas":
        used = np.nonzero(layout >= 0)
        key = used[0] * (int(layout.max()) + 1) + layout[used]
        order = np.argsort(key, kind="stable")
        layer, rank, slot = (axis[order] for axis in used)
        first = np.diff(key[order], prepend=-1) != 0
        first_on_node = first | (np.diff(node[rank], prepend=-1) != 0)
        first_on_rank = first | (np.diff(rank, prepend=-1) != 0)
        expert = first.cumsum() - 1
        on_several_nodes = np.bincount(expert, first_on_node)[expert] > 1
        return cls(layer, rank, slot, first, first_on_node, first_on_rank, first_on_node & on_several_nodes)


def nearest_shares(layout: np.ndarray, nodes: int) -> np.ndarray:
    """`[layers, ranks, slots]`: the share of its expert's tokens that each slot gets, if every rank sends alike."""
    node = node_of_ranks(layout.shape[1], nodes)
    layer, rank, slot, first, first_on_node, serves_rank, serves_node = _Replicas.of(layout, node)
    expert, expert_on_node = first.cumsum() - 1, first_on_node.cumsum() - 1
    neighbours = np.bincount(node)[node[rank]] - np.bincount(expert_on_node, serves_rank)[expert_on_node]
    senders = serves_rank + serves_node * neighbours
    undecided = len(node) - np.bincount(expert, senders)
    shares = np.zeros(layout.shape)
    shares[layer, rank, slot] = (senders + (undecided / np.bincount(expert))[expert]) / len(node)
    return shares


def nearest_slots(layout: np.ndarray, nodes: int, sender: int) -> np.ndarray:
    """`[layers, experts]`: the global slot to which the rank `sender` sends. Where any will do, ranks take turns."""
    node = node_of_ranks(layout.shape[1], nodes)
    layer, rank, slot, first, _, serves_rank, serves_node = _Replicas.of(layout, node)
    starts, expert = np.flatnonzero(first), first.cumsum() - 1
    chosen = starts + (sender + layout[layer, rank, slot][starts]) % np.bincount(expert)
    for nearer in (serves_node & (node[rank] == node[sender]), serves_rank & (rank == sender)):
        chosen[expert[nearer]] = np.flatnonzero(nearer)
    return (rank * layout.shape[2] + slot)[chosen].reshape(len(layout), -1)


def mean_over_peak(ranks: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Balance of rank loads `[..., ranks]`, with `weights` along the first axis. Rows without tokens are left out."""
    peak = ranks.max(-1)
    weight = (peak > 0) * (1.0 if weights is None else np.reshape(weights, (-1,) + (1,) * (peak.ndim - 1)))
    counted = weight > 0
    return float(np.average(ranks.mean(-1)[counted] / peak[counted], weights=weight[counted])) if counted.any() else 1.0
