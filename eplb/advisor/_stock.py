"""The method of DeepSeek's EPLB, which vLLM and SGLang use by default, so that a replay can show it beside ours."""

import numpy as np


def stock_layout(totals: np.ndarray, ranks: int, slots: int, nodes: int, groups: int) -> np.ndarray:
    """`[layers, ranks, slots]` from `totals` `[layers, experts]`. It ignores the live layout and may stack replicas."""
    layers, experts = totals.shape
    if groups % nodes or ranks % nodes:
        nodes = groups = 1
    # 1. Whole groups go to nodes. From here on, a row is one node of one layer.
    by_group = totals.reshape(layers, groups, -1).astype(np.float64)
    group_order = _pack(by_group.sum(-1), nodes)
    members = (group_order[..., None] * (experts // groups) + np.arange(experts // groups)).reshape(layers * nodes, -1)
    tokens = np.take_along_axis(by_group, group_order[..., None], 1).reshape(members.shape)
    # 2. Each spare slot goes to the expert with the most tokens per replica.
    rows, replicas = np.arange(len(tokens)), np.ones(tokens.shape)
    member_of_slot = np.tile(np.arange(ranks * slots // nodes), (len(rows), 1))
    for slot in range(members.shape[1], member_of_slot.shape[1]):
        member_of_slot[:, slot] = (tokens / replicas).argmax(1)
        replicas[rows, member_of_slot[:, slot]] += 1
    # 3. Replicas go to the node's ranks.
    slot_order = _pack(np.take_along_axis(tokens / replicas, member_of_slot, 1), ranks // nodes)
    placed = np.take_along_axis(member_of_slot, slot_order, 1)
    return np.take_along_axis(members, placed, 1).reshape(layers, ranks, slots)


def _pack(weights: np.ndarray, bins: int) -> np.ndarray:
    """Each row's items in the order of their bins. The heaviest goes first, each to the lightest bin that has room."""
    rows, items = np.arange(len(weights)), weights.shape[1]
    room = items // bins
    packed, filled, loads = np.empty(weights.shape, np.int64), *np.zeros((2, len(rows), bins))
    for item in np.argsort(-weights, kind="stable").T:
        chosen = np.where(filled < room, loads, np.inf).argmin(1)
        packed[rows, chosen * room + filled[rows, chosen].astype(np.int64)] = item
        filled[rows, chosen] += 1
        loads[rows, chosen] += weights[rows, item]
    return packed
