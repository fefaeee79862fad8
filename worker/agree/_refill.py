"""The layout after ranks have left or joined, reached with the fewest copies. Every rank computes the same."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from eplb.core import LayoutError, replica_counts

_MOST_NAMED = 8


class Refill(NamedTuple):
    layer: int
    expert: int
    target: tuple[int, int]  # (rank, slot)
    sender: int
    slot: int  # the sender's, or -1 for its host store


def plan_refill(
    held: np.ndarray, experts: int, widths: Sequence[int], newcomers: Sequence[int], stores: Sequence[int]
) -> tuple[np.ndarray, list[Refill]]:
    """A layout that has every expert, and the copies that lead to it.

    `held` `[layers, ranks, slots]` is what the ranks hold, with -1 where `newcomers` are to be filled; `stores` are
    the ranks that have a host store. A survivor changes only where an expert would otherwise have no slot.
    """
    replicas = replica_counts(held, experts)
    _check_possible(replicas, held.shape[1], widths, bool(stores))
    layout = held.copy()
    refills: list[Refill] = []
    is_new = np.isin(np.arange(held.shape[1]), newcomers)
    drained = (held < 0).all((0, 2)) & ~is_new
    for layer, width in enumerate(widths):
        slots, counts = layout[layer, :, :width], replicas[layer]
        for expert in np.flatnonzero(counts == 0).tolist():
            _place(expert, slots, counts, held[layer, :, :width], is_new, drained)
        for rank, slot in np.argwhere((slots < 0) & is_new[:, None]).tolist():
            # The expert with the fewest copies, so that the next loss takes as few last ones as it can.
            expert = int(np.where(np.isin(np.arange(experts), slots[rank]), np.inf, counts).argmin())
            slots[rank, slot] = expert
            counts[expert] += 1
        kept = np.where(layout[layer] == held[layer], held[layer], -1)
        for rank, slot in np.argwhere(layout[layer] != held[layer]).tolist():
            expert = int(layout[layer, rank, slot])
            if holders := np.argwhere(kept == expert).tolist():
                sender, source = holders[len(refills) % len(holders)]
            else:
                sender, source = rank if rank in stores else stores[len(refills) % len(stores)], -1
            refills.append(Refill(layer, expert, (rank, slot), sender, source))
    return layout, refills


def _check_possible(replicas: np.ndarray, ranks: int, widths: Sequence[int], has_store: bool) -> None:
    experts = replicas.shape[1]
    if (short := experts - ranks * min(widths)) > 0:
        raise LayoutError(
            f"{ranks} ranks with {min(widths)} slots each are {short} slots short of the {experts} experts. "
            "Regroup with more ranks, or start with more spare slots."
        )
    if (lost := np.argwhere(replicas == 0).tolist()) and not has_store:
        names = ", ".join(f"expert {expert} of layer {layer}" for layer, expert in lost[:_MOST_NAMED])
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        raise LayoutError(
            f"no copy is left of {names}{more}. Load the model again and attach. "
            'With source="host" every host keeps all experts.'
        )


def _place(
    expert: int, slots: np.ndarray, counts: np.ndarray, before: np.ndarray, is_new: np.ndarray, drained: np.ndarray
) -> None:
    """Give `expert` a slot that is empty, or whose expert has another copy."""
    rank, slot = np.nonzero((slots < 0) | (counts[slots] > 1))
    leaving, received = slots[rank, slot], (slots != before).sum(1)
    # The last key comes first: no drained rank, then a newcomer, an empty slot, and an even share of the copying.
    best = np.lexsort((-counts[leaving] * (leaving >= 0), received[rank], leaving >= 0, ~is_new[rank], drained[rank]))[
        0
    ]
    if leaving[best] >= 0:
        counts[leaving[best]] -= 1
    slots[rank[best], slot[best]], counts[expert] = expert, 1
