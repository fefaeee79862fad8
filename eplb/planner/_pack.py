"""Fill one layer's empty slots greedily. This makes a first layout, and repairs a broken one."""

from typing import NamedTuple

import numpy as np

from eplb.planner._jit import inline, kernel, part

GROUP_SPREAD = 0.5  # when a rank is chosen, load of the expert's own group counts this much extra


class Bins(NamedTuple):
    """Some ranks, and the experts that must be on them."""

    layout: np.ndarray  # [ranks, slots], -1 for empty; updated
    slowness: np.ndarray  # [ranks]
    pinned: np.ndarray  # [ranks, slots] true where the expert must stay
    members: np.ndarray  # those experts, heaviest first
    mean: np.ndarray  # [all experts]
    fixed: np.ndarray  # [all experts]
    replicas: np.ndarray  # [all experts], also those on other ranks; updated


class Deck(NamedTuple):
    """The state of one filling."""

    free: np.ndarray  # [ranks] how many slots are empty
    empty: np.ndarray  # [ranks, slots] which ones
    openings: np.ndarray  # [all experts] ranks that have an empty slot and lack the expert
    speed: np.ndarray  # [ranks]
    load: np.ndarray  # [ranks], infinite for a full one
    of_group: np.ndarray  # [groups, ranks] load
    merit: np.ndarray  # [ranks] for the replica in hand
    merit_bits: np.ndarray  # `merit` seen as int32
    wanted: np.ndarray  # [members] new slots
    cost: np.ndarray  # [members] of one replica


@inline
def _cost(bins: Bins, expert: int, replicas: int) -> float:
    return bins.mean[expert] / replicas + bins.fixed[expert]


@inline
def _holds(bins: Bins, rank: int, expert: int) -> bool:
    held = False
    for other in bins.layout[rank]:
        held |= other == expert
    return held


@part
def _least_missed(bins: Bins) -> tuple[float, int, int]:
    """The replica that is easiest to do without: what its expert's others would then take, its rank and its slot."""
    least, best_rank, best_slot = np.inf, 0, 0
    for rank in range(len(bins.layout)):
        for slot, expert in enumerate(bins.layout[rank]):
            if expert >= 0 and bins.replicas[expert] > 1 and not bins.pinned[rank, slot]:
                load = bins.mean[expert] / (bins.replicas[expert] - 1)
                if load < least:
                    least, best_rank, best_slot = load, rank, slot
    return least, best_rank, best_slot


@inline
def _drop(bins: Bins, rank: int, slot: int) -> None:
    bins.replicas[bins.layout[rank, slot]] -= 1
    bins.layout[rank, slot] = -1


@part
def _make_room(bins: Bins) -> None:
    """Empty as many slots as the missing members need."""
    short = 0
    for expert in bins.members:
        short += bins.replicas[expert] == 0
    for row in bins.layout:
        for expert in row:
            short -= expert < 0
    for _ in range(short):
        _, rank, slot = _least_missed(bins)
        _drop(bins, rank, slot)


@part
def _count(bins: Bins, deck: Deck) -> None:
    """Set how many new slots each member wants: one if it is missing, and the rest for the heaviest replicas."""
    members, replicas, wanted, load = bins.members, bins.replicas, deck.wanted, deck.cost
    spare = 0
    for free in deck.free:
        spare += free
    for index, expert in enumerate(members):
        wanted[index] = replicas[expert] == 0
        replicas[expert] += wanted[index]
        spare -= wanted[index]
        load[index] = bins.mean[expert] / replicas[expert]
    while spare > 0:
        best = 0
        for index, expert in enumerate(members):
            if bins.mean[expert] <= load[best]:  # the members that follow are lighter still
                break
            if load[index] > load[best]:
                best = index
        if load[best] < 0:
            break
        expert = members[best]
        if wanted[best] < deck.openings[expert]:
            wanted[best] += 1
            replicas[expert] += 1
            load[best] = bins.mean[expert] / replicas[expert]
            spare -= 1
        else:
            load[best] = -1
    for index, expert in enumerate(members):
        deck.cost[index] = _cost(bins, expert, replicas[expert])


@inline
def _largest(bits: np.ndarray) -> int:
    """Where the largest of some float32 values is, to about four digits, or -1 if none is positive.

    Positive floats order as their `bits` do. With the index in the last bits, this is one vectorised maximum.
    """
    mask = 1
    while mask < len(bits):
        mask = 2 * mask + 1
    key = np.int32(0)
    for index in range(len(bits)):
        key = max(key, np.int32(bits[index] & ~mask | index))
    return int(key) & mask if key > mask else -1


@inline
def _place(bins: Bins, deck: Deck, rank: int, expert: int) -> None:
    deck.free[rank] -= 1
    bins.layout[rank, deck.empty[rank, deck.free[rank]]] = expert


@part
def _rank_by_cost(cost: np.ndarray, order: np.ndarray) -> None:
    """Costliest first. An insertion sort, since only the replicated members are out of place."""
    for index in range(len(cost)):
        at = index
        while at > 0 and cost[order[at - 1]] < cost[index]:
            order[at] = order[at - 1]
            at -= 1
        order[at] = index


@part
def _deal(bins: Bins, deck: Deck, order: np.ndarray, group_size: int) -> None:
    """The heaviest replica goes to the lightest rank that has room, and so on."""
    load, merit, free = deck.load, deck.merit, deck.free
    for rank in range(len(load)):
        for expert in bins.layout[rank]:
            if expert >= 0:
                load[rank] += _cost(bins, expert, bins.replicas[expert]) if free[rank] else np.inf
                deck.of_group[expert // group_size, rank] += _cost(bins, expert, bins.replicas[expert])
    for index in order:
        expert, cost = bins.members[index], np.float32(deck.cost[index] + 1e-12)
        group = deck.of_group[np.uint32(expert) // np.uint32(group_size)]
        for _ in range(deck.wanted[index]):
            for rank in range(len(load)):
                merit[rank] = deck.speed[rank] / (load[rank] + cost + np.float32(GROUP_SPREAD) * group[rank])
            best = _largest(deck.merit_bits)
            while best >= 0 and bins.replicas[expert] > 1 and _holds(bins, best, expert):
                merit[best] = 0
                best = _largest(deck.merit_bits)
            if best < 0:  # the only ranks with room hold the expert already
                bins.replicas[expert] -= 1
                continue
            _place(bins, deck, best, expert)
            load[best] += cost if free[best] else np.inf
            group[best] += cost


@part
def _fill_leftovers(bins: Bins, deck: Deck) -> None:
    for rank in range(len(deck.free)):
        for _ in range(deck.free[rank]):
            most, best = -1.0, -1
            for expert in bins.members:
                if bins.mean[expert] / bins.replicas[expert] > most and not _holds(bins, rank, expert):
                    most, best = bins.mean[expert] / bins.replicas[expert], expert
            _place(bins, deck, rank, best)
            bins.replicas[best] += 1


@kernel
def count_replicas(layout: np.ndarray, experts: int) -> np.ndarray:
    replicas = np.zeros(experts, np.int64)
    for row in layout:
        for expert in row:
            if expert >= 0:
                replicas[expert] += 1
    return replicas


@kernel
def fill(bins: Bins, group_size: int) -> None:
    """Give empty slots to missing experts, then to replicas of the heaviest."""
    _make_room(bins)
    (ranks, slots), experts, members = bins.layout.shape, len(bins.mean), len(bins.members)
    merit, order = np.empty(ranks, np.float32), np.empty(members, np.int64)
    deck = Deck(
        free=np.zeros(ranks, np.int64),
        empty=np.empty((ranks, slots), np.int64),
        openings=np.zeros(experts, np.int64),
        speed=np.empty(ranks, np.float32),
        load=np.zeros(ranks, np.float32),
        of_group=np.zeros((experts // group_size, ranks), np.float32),
        merit=merit,
        merit_bits=merit.view(np.int32),
        wanted=np.empty(members, np.int64),
        cost=np.empty(members),
    )
    open_ranks = 0
    for rank in range(ranks):
        deck.speed[rank] = 1 / bins.slowness[rank]
        for slot in range(slots - 1, -1, -1):
            if bins.layout[rank, slot] < 0:
                deck.empty[rank, deck.free[rank]] = slot
                deck.free[rank] += 1
        if deck.free[rank] > 0:
            open_ranks += 1
            for expert in bins.layout[rank]:
                if expert >= 0:
                    deck.openings[expert] -= 1
    for expert in range(experts):
        deck.openings[expert] += open_ranks
    _count(bins, deck)
    _rank_by_cost(deck.cost, order)
    _deal(bins, deck, order, group_size)
    _fill_leftovers(bins, deck)


@kernel
def release(bins: Bins, margin: float) -> int:
    """Empty the slots of a full layout that heavier experts have a better claim to, and count them.

    A claim is better if the claimant's replicas are `margin` times as heavy as the loser's would become.
    """
    promised, released = np.zeros(len(bins.mean), np.int64), 0
    while True:
        most, claimant = 0.0, 0
        for expert in bins.members:
            if bins.mean[expert] <= most:  # the members that follow are lighter still
                break
            replicas = bins.replicas[expert] + promised[expert]
            if bins.mean[expert] / replicas > most and replicas < len(bins.layout):
                most, claimant = bins.mean[expert] / replicas, expert
        least, rank, slot = _least_missed(bins)
        if not most > margin * least:
            return released
        _drop(bins, rank, slot)
        promised[claimant] += 1
        released += 1
