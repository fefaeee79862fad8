"""What a move would change, worked out without making it.

A move is two *halves*, one for each of its experts. A half is described once and then paired with many others. The
estimate for a pair is exact, unless a third rank holds both experts.
"""

from typing import NamedTuple

import numpy as np

from eplb.planner._board import (
    Board,
    away_toll,
    covariance,
    has_replicas,
    has_variance,
    list_holders,
    outlooks,
    rise,
    root,
    toll_at,
    weight,
)
from eplb.planner._chains import NONE, holds
from eplb.planner._jit import inline, part, stage

OURS = 0  # the entry of `Halves` for the expert that the heavy rank gives


class Trade(NamedTuple):
    change: float  # in cost, as estimated: below 0 is a gain
    toll: float  # the part of `change` that is not in the peak, which is exact
    place: int
    expert: int  # goes to `place`
    back: int  # the place for the expert that it displaces; NONE for a copy


class Halves(NamedTuple):
    """Each entry describes one expert leaving a place, joining a rank, or both."""

    expert: np.ndarray  # [entries]
    place: np.ndarray  # [entries] that it leaves
    old_share: np.ndarray  # [entries] at that place
    new_share: np.ndarray  # [entries] on the rank that it joins
    toll: np.ndarray  # [entries] infinite if the half is not allowed
    endangered: np.ndarray  # [entries] 1 if the expert stops being safe, -1 if it becomes safe
    left: np.ndarray  # [entries, outlooks] the height of the rank that it leaves
    rise: np.ndarray  # [entries, outlooks] in the height of the rank that it joins
    others: np.ndarray  # [entries, outlooks] the rise in the weights of its other holders
    at_focus: np.ndarray  # [entries, outlooks] the rise in the height of the rank in `focus`, if it is one of those
    focus: np.ndarray  # [1] the heavy rank, which often holds both experts of a copy
    rough_left: np.ndarray  # [entries] `left`, averaged over the outlooks
    rough_rise: np.ndarray  # [entries] `rise`, likewise
    rough_toll: np.ndarray  # [entries] `toll`, plus about what `others` costs


@stage
def new_halves(entries: int) -> Halves:
    return Halves(
        expert=np.zeros(entries, np.int64),
        place=np.zeros(entries, np.int64),
        old_share=np.empty(entries),
        new_share=np.empty(entries),
        toll=np.empty(entries),
        endangered=np.zeros(entries, np.int64),
        left=np.empty((entries, 2)),
        rise=np.empty((entries, 2)),
        others=np.empty((entries, 2)),
        at_focus=np.zeros((entries, 2)),
        focus=np.zeros(1, np.int64),
        rough_left=np.zeros(entries),
        rough_rise=np.zeros(entries),
        rough_toll=np.empty(entries),
    )


@inline
def no_move(change: float) -> Trade:
    return Trade(change, 0.0, np.int64(NONE), np.int64(NONE), np.int64(NONE))  # type: ignore[arg-type]


@inline
def _is_allowed(board: Board, expert: int, leaves: int, joins: int) -> bool:
    terms = board.terms
    if leaves != NONE and terms.pinned[leaves]:
        return False
    if joins == NONE:
        return has_replicas(board, expert)
    if terms.strict and terms.home[expert] != board.fabric.node[joins]:
        return False
    return terms.room[joins] > 0 and not holds(board.held, joins, expert)


@inline
def _is_safe(board: Board, holders: int) -> bool:
    """Of the expert that `list_holders` listed last. Domains ascend with the ranks."""
    domain = board.fabric.domain
    return domain[board.holder_ranks[0]] != domain[board.holder_ranks[holders - 1]]


@part
def _share_anew(board: Board, halves: Halves, entry: int, joins: int) -> tuple[float, float, float]:
    """The part of a half that concerns the expert's other holders.

    Returns the share of the rank that it joins, the rise in the others' tolls, and about what their weights add.
    """
    new_share = toll = others = 0.0
    expert, leaves = halves.expert[entry], halves.place[entry]
    keeps_safe = len(board.fabric.domain) > 0
    was_safe = keeps_safe and _is_safe(board, list_holders(board, expert, NONE, NONE))
    holders = list_holders(board, expert, leaves, joins)
    halves.endangered[entry] = int(was_safe) - int(keeps_safe and _is_safe(board, holders))
    for index in range(holders):
        place, rank, share = board.holders[index], board.holder_ranks[index], board.holder_shares[index]
        if place == NONE:
            new_share = share
        elif share != board.share[place]:
            toll += away_toll(board, rank, expert) * (share - board.share[place])
            more = rise(board, rank, expert, board.share[place], share)
            if rank == halves.focus[0]:
                halves.at_focus[entry, 0], halves.at_focus[entry, 1] = more
            for outlook in range(outlooks(board)):
                height = board.height[rank, outlook]
                halves.others[entry, outlook] += weight(height + more[outlook]) - weight(height)
    for outlook in range(outlooks(board)):
        others += board.slope[outlook] * halves.others[entry, outlook]
    return new_share, toll, others


@inline
def describe(board: Board, halves: Halves, entry: int, expert: int, leaves: int, joins: int) -> bool:
    """Fill in the half in which `expert` leaves a place and joins a rank, either of which may be NONE.

    Returns whether it is allowed.
    """
    if not _is_allowed(board, expert, leaves, joins):
        halves.toll[entry] = halves.rough_toll[entry] = np.inf
        return False
    old_share = new_share = board.share[leaves] if leaves != NONE else 0.0
    chance, at = board.demand.chance, np.uint64(entry)  # unsigned, to spare the tests for a negative index
    halves.expert[at], halves.place[at], halves.old_share[at] = expert, leaves, old_share
    halves.endangered[at], halves.others[at, 0], halves.others[at, 1] = 0, 0.0, 0.0
    halves.at_focus[at, 0], halves.at_focus[at, 1] = 0.0, 0.0
    toll = others = 0.0
    place_matters = board.fabric.nearest or len(board.fabric.domain) > 0
    if leaves == NONE or joins == NONE or (place_matters and old_share < 1):
        new_share, toll, others = _share_anew(board, halves, entry, joins)
    if leaves != NONE:
        rank = board.held.rank[leaves]
        toll -= board.toll[leaves]
        if has_variance(board.demand):
            calm, changed = board.without[leaves, 0], board.without[leaves, 1]
        else:
            calm = changed = board.height[rank, 0] - board.fabric.slowness[rank] * board.load[leaves]
        halves.left[at, 0], halves.left[at, 1] = calm, changed
        halves.rough_left[at] = chance[0] * calm + chance[1] * changed
    if joins != NONE:
        toll += toll_at(board, joins, expert, new_share)
        calm, changed = rise(board, joins, expert, 0.0, new_share)
        halves.rise[at, 0], halves.rise[at, 1] = calm, changed
        halves.rough_rise[at] = chance[0] * calm + chance[1] * changed
    halves.new_share[at], halves.toll[at], halves.rough_toll[at] = new_share, toll, toll + others
    return True


@inline
def _weight_change(board: Board, halves: Halves, outlook: int, out: int, into: int, together: float) -> float:
    """Of the rank that the entry `out` leaves and the entry `into` joins. `together` is their experts' covariance."""
    rank = board.held.rank[halves.place[out]]
    # The rise was worked out beside the expert that leaves, so their covariance comes off again.
    variance = 2 * halves.old_share[out] * halves.new_share[into] * together
    overlap = board.goal.caution[outlook] * board.fabric.slowness[rank] ** 2 * variance
    height = halves.left[out, outlook] + halves.rise[into, outlook] - overlap
    return weight(height) - weight(board.height[rank, outlook])


@part
def better(board: Board, halves: Halves, theirs: int, best: Trade) -> Trade:
    """The move that pairs the entries OURS and `theirs`, if it is allowed and better than `best`."""
    demand, toll = board.demand, halves.toll[OURS] + halves.toll[theirs]
    if toll == np.inf or halves.endangered[OURS] + halves.endangered[theirs] > 0:
        return best
    together = covariance(demand, demand.factors[halves.expert[OURS]], demand.factors[halves.expert[theirs]])
    least, calm, changed = toll, 0.0, 0.0
    for outlook in range(outlooks(board)):
        total = board.total[outlook] + halves.others[OURS, outlook] + halves.others[theirs, outlook]
        total += _weight_change(board, halves, outlook, theirs, OURS, together[outlook])
        if halves.place[OURS] != NONE:
            total += _weight_change(board, halves, outlook, OURS, theirs, together[outlook])
        one, other = halves.at_focus[OURS, outlook], halves.at_focus[theirs, outlook]
        if one != 0 and other != 0:  # heights add up, and weights do not
            height = board.height[halves.focus[0], outlook]
            total += weight(height + one + other) - weight(height + one) - weight(height + other) + weight(height)
        calm, changed = (calm, total) if outlook else (total, changed)
        least += board.slope[outlook] * (total - board.total[outlook]) * board.total[outlook] / max(total, 1e-200)
    # The roots are slow, and most moves fail even by this lower bound on their change.
    if least >= best.change:
        return best
    change = toll + demand.chance[0] * (root(calm) - board.peak[0])
    if outlooks(board) == 2:
        change += demand.chance[1] * (root(changed) - board.peak[1])
    if change < best.change:
        return Trade(change, toll, halves.place[theirs], halves.expert[OURS], halves.place[OURS])
    return best


@part
def judge(board: Board, halves: Halves, place: int, expert: int, back: int) -> Trade:
    """One given move, however bad. Its place is NONE if it is not allowed."""
    source = board.held.rank[back] if back != NONE else NONE
    describe(board, halves, OURS, expert, back, board.held.rank[place])
    describe(board, halves, OURS + 1, board.expert[place], place, source)
    return better(board, halves, OURS + 1, no_move(np.inf))
