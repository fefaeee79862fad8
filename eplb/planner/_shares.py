"""From how many rows each slot takes to which rows they are."""

import numpy as np

from eplb.planner._jit import kernel
from eplb.planner._split import split_layer


def share_out(counts: np.ndarray, layout: np.ndarray, source: int, wake: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows `counts` `[sources, experts]` between replicas as `eplb.split` does.

    Returns `[sources, global slots]` rows, and the permutation that takes the rows of `source` from the order of
    their experts to the order of their slots.
    """
    return _assign(counts, layout.ravel(), split_layer(counts.sum(0), layout, wake).ravel(), source)


@kernel
def _assign(counts: np.ndarray, held: np.ndarray, shares: np.ndarray, source: int) -> tuple[np.ndarray, np.ndarray]:
    sources, experts = counts.shape
    flow = np.zeros((sources, len(held)), np.int64)
    # The sources fill an expert's replicas in turn.
    turn, taken = np.zeros(experts, np.int64), np.zeros(experts, np.int64)
    for slot in range(len(held)):
        expert, room = held[slot], shares[slot]
        while room:
            rows = min(room, counts[turn[expert], expert] - taken[expert])
            flow[turn[expert], slot] = rows
            room -= rows
            taken[expert] += rows
            if room:
                turn[expert] += 1
                taken[expert] = 0
    next_row, total = np.empty(experts, np.int64), 0
    for expert in range(experts):
        next_row[expert] = total
        total += counts[source, expert]
    by_slot, filled = np.empty(total, np.int64), 0
    for slot in range(len(held)):
        for _ in range(flow[source, slot]):
            by_slot[filled] = next_row[held[slot]]
            next_row[held[slot]] += 1
            filled += 1
    return flow, by_slot
