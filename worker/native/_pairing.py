"""The tables of `dispatch="level"`, built on the host.

Levelling takes a fixed number of rounds. In each, a rank meets at most one other rank that shares an expert with it,
and the two divide that expert's rows so that the slower one is as fast as it can be. No two pairs share a rank, so a
round is one step for all ranks, and never raises the peak.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import torch

ROUNDS = 16
# An expert starts evenly spread if each replica then gets this many times `wake_cost` in rows, else on its home slot.
SPREAD = 2
MAX_WAKE_COST = 10**6  # times stay within 32 bits


class LevelTables(NamedTuple):
    """Views of one flat table. N is the number of global slots."""

    held: torch.Tensor  # [N] each slot's expert; the last expert for an empty slot
    replicas: torch.Tensor  # [N] the replicas of that expert
    place: torch.Tensor  # [N] the slot's number among them, 0 being the expert's home; -1 for an empty slot
    order: torch.Tensor  # [N] the slots by expert, with the empty ones last
    offered: torch.Tensor  # [ROUNDS, ranks] the global slot whose rows a rank divides
    partner: torch.Tensor  # [ROUNDS, ranks] the rank that it meets, or itself
    wake: torch.Tensor  # [1] the cost of a slot that has any rows, in rows

    @classmethod
    def within(cls, flat: torch.Tensor, ranks: int, slots: int) -> "LevelTables":
        held, replicas, place, order, offered, partner, wake = flat.split(
            [ranks * slots] * 4 + [ROUNDS * ranks] * 2 + [1]
        )
        return cls(held, replicas, place, order, offered.view(ROUNDS, ranks), partner.view(ROUNDS, ranks), wake)


def level_table(layout: np.ndarray, experts: int, wake: int) -> np.ndarray:
    """The fields of `LevelTables`, one after another."""
    held, slots = layout.ravel(), layout.shape[1]
    holders: dict[int, list[int]] = defaultdict(list)
    for slot in np.flatnonzero(held >= 0).tolist():
        holders[int(held[slot])].append(slot)
    _put_homes_first(holders, slots)
    replicas, place = np.ones_like(held), np.full_like(held, -1)
    for own in holders.values():
        replicas[own], place[own] = len(own), range(len(own))
    order = np.argsort(np.where(held < 0, experts, held), kind="stable")
    offered, partner = _schedule([own for own in holders.values() if len(own) > 1], *layout.shape)
    return np.concatenate([held % experts, replicas, place, order, offered.ravel(), partner.ravel(), [wake]])


def _put_homes_first(holders: dict[int, list[int]], slots: int) -> None:
    """Choose each expert's first slot so that the ranks are home to equally many experts, as far as they can be."""
    homes = Counter(own[0] // slots for own in holders.values() if len(own) == 1)
    guests: dict[int, list[list[int]]] = defaultdict(list)  # the shared experts that are at home on each rank
    for own in (own for own in holders.values() if len(own) > 1):
        # Search the ranks that could make room by passing a guest on; the emptiest of them gets one more.
        entered = {slot // slots: (own, slot) for slot in own}
        reached = list(entered)
        for rank in reached:
            for guest in guests[rank]:
                for slot in guest:
                    if slot // slots not in entered:
                        entered[slot // slots] = guest, slot
                        reached.append(slot // slots)
        rank = min(reached, key=homes.__getitem__)
        homes[rank] += 1
        while True:
            mover, slot = entered[rank]
            guests[rank].append(mover)
            rank = mover[0] // slots
            mover.insert(0, mover.pop(mover.index(slot)))
            if mover is own:
                break
            guests[rank].remove(mover)


def _schedule(shared: list[list[int]], ranks: int, slots: int) -> tuple[np.ndarray, np.ndarray]:
    """Who meets whom in each round: the pairs of replicas that have waited longest, as far as their ranks are free."""
    # Replicas meet at distances 1, 2, 4 and so on, which spreads a hot expert's rows in few rounds.
    pairs = dict.fromkeys(
        (min(ends), max(ends))
        for power in range(max(map(len, shared), default=0).bit_length())
        for own in shared
        for index in range(len(own) if 2**power < len(own) else 0)
        if (ends := (own[index], own[(index + 2**power) % len(own)]))[0] // slots != ends[1] // slots
    )
    offered, partner = np.tile(np.arange(ranks) * slots, (ROUNDS, 1)), np.tile(np.arange(ranks), (ROUNDS, 1))
    for turn in range(ROUNDS):
        busy: set[int] = set()
        for first, second in list(pairs):
            one, other = first // slots, second // slots
            if one not in busy and other not in busy:
                busy |= {one, other}
                offered[turn, one], offered[turn, other] = first, second
                partner[turn, one], partner[turn, other] = other, one
                pairs[first, second] = pairs.pop((first, second))  # to the back of the queue
    return offered, partner
