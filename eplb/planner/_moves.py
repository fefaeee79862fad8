"""Finding the best move for a heavy rank.

There are two kinds. A *swap* exchanges two ranks' experts. A *copy* gives an expert one more replica, in the slot of
a *donor*, which has another replica elsewhere.
"""

from typing import NamedTuple

import numpy as np

from eplb.planner._board import Board, outlooks, weight
from eplb.planner._chains import NONE
from eplb.planner._halves import OURS, Halves, Trade, better, describe, judge, no_move
from eplb.planner._jit import inline, part, stage

DONORS_SEEN = 16  # on the lightest ranks
DONORS = 4  # the best of those, which are paired with each expert that might be copied


class Shortlist(NamedTuple):
    """The best few of some ranks or entries, best first."""

    member: np.ndarray
    merit: np.ndarray  # higher is better


@inline
def _enlist(shortlist: Shortlist, count: int, most: int, member: int, merit: float) -> int:
    """Insert `member` among `count` others, and return how many are kept."""
    at = count
    while at > 0 and merit > shortlist.merit[at - 1]:
        shortlist.member[at], shortlist.merit[at] = shortlist.member[at - 1], shortlist.merit[at - 1]
        at -= 1
    shortlist.member[at], shortlist.merit[at] = member, merit
    return min(count + 1, most)


@inline
def glance(board: Board, places: np.ndarray, partner: int) -> tuple[float, int, int]:
    """By mean loads alone, the most that a swap with `partner` lowers the two ranks' peak, and its two places."""
    rank = board.held.rank[places[0]]
    gap, slowness = board.burden[rank] - board.burden[partner], board.fabric.slowness
    best, ours, theirs = -np.inf, places[0], partner * board.slots
    for place in places:
        for other in range(partner * board.slots, (partner + 1) * board.slots):
            shift = board.load[place] - board.load[np.uint64(other)]  # unsigned, to spare the test for a negative index
            gain = min(shift * slowness[rank], gap - shift * slowness[partner])
            if gain > best:
                best, ours, theirs = gain, place, other
    return best, ours, theirs


@part
def list_partners(board: Board, shortlist: Shortlist, places: np.ndarray, node: int, reach: int, most: int) -> int:
    """List the `most` promising partners for a rank's `places`, on `node` unless that is NONE, and count them.

    With few slots these are not the lightest ranks, since the lightest experts sit beside heavy ones.
    """
    rank, count = board.held.rank[places[0]], 0
    for partner in board.order:
        # A swap gains at most half the gap, and gaps shrink along the order. Near that, looking on is not worth it.
        gap = board.burden[rank] - board.burden[partner]
        if reach == 0 or (count == most and shortlist.merit[most - 1] >= 0.3 * gap):
            break
        if partner != rank and board.terms.room[partner] > 0 and node in (NONE, board.fabric.node[partner]):
            count, reach = _enlist(shortlist, count, most, partner, glance(board, places, partner)[0]), reach - 1
    return count


@inline
def _best_match(board: Board, halves: Halves, slope: float, least: float) -> tuple[float, int]:
    """The rough cost of the partner's entry that goes best with OURS, and that entry; NONE if none is below `least`."""
    left, more, endangered = halves.rough_left[OURS], halves.rough_rise[OURS], halves.endangered[OURS]
    match = NONE
    for entry in range(1, 1 + board.slots):
        weights = weight(left + halves.rough_rise[entry]) + weight(halves.rough_left[entry] + more)
        cost = slope * weights + halves.rough_toll[entry]
        if cost < least and endangered + halves.endangered[entry] <= 0:
            least, match = cost, entry
    return least, match


@part
def best_swap(board: Board, halves: Halves, places: np.ndarray, partners: np.ndarray, best: Trade) -> Trade:
    """The best swap of one of a rank's `places` with a slot of one of `partners`, if it is better than `best`."""
    if board.terms.room[-1] < 2:
        return best
    rank, rough_peak = board.held.rank[places[0]], 0.0
    for outlook in range(outlooks(board)):
        rough_peak += board.demand.chance[outlook] * board.peak[outlook]
    slope = rough_peak / (16 * weight(rough_peak))
    for partner in partners:
        for slot in range(board.slots):
            place = partner * board.slots + slot
            describe(board, halves, 1 + slot, board.expert[place], place, rank)
        least = np.inf
        for place in places:
            if describe(board, halves, OURS, board.expert[place], place, partner):
                least, match = _best_match(board, halves, slope, least)
                if match != NONE:  # only the pairs that are roughly the best so far are judged in full
                    best = better(board, halves, match, best)
    return best


@inline
def _list_donors(board: Board, halves: Halves, shortlist: Shortlist, rank: int, typical: float) -> int:
    """List the entries of the slots that would best take a `typical` new replica for `rank`, and count them."""
    seen = count = 0
    for holder in board.order:
        in_reach = not board.terms.strict or board.fabric.node[holder] == board.fabric.node[rank]
        if holder == rank or board.terms.room[holder] <= 0 or not in_reach:
            continue
        for place in range(holder * board.slots, (holder + 1) * board.slots):
            entry = 1 + seen
            if board.share[place] == 1 or not describe(board, halves, entry, board.expert[place], place, NONE):
                continue
            cost = halves.rough_toll[entry]
            for outlook in range(outlooks(board)):
                height = halves.left[entry, outlook] + typical * board.fabric.slowness[holder]
                cost += board.slope[outlook] * (weight(height) - weight(board.height[holder, outlook]))
            seen, count = seen + 1, _enlist(shortlist, count, DONORS, entry, -cost)
            if seen == DONORS_SEEN:
                return count
    return count


@part
def best_copy(board: Board, halves: Halves, shortlist: Shortlist, places: np.ndarray, best: Trade) -> Trade:
    """The best copy of a heavy expert at one of a rank's `places`, if it is better than `best`."""
    typical, halves.focus[0] = 0.0, board.held.rank[places[0]]
    for place in places:
        share = board.share[place]
        typical = max(typical, board.demand.mean[board.expert[place]] * share / (1 + share))
    for index in range(_list_donors(board, halves, shortlist, halves.focus[0], typical)):
        donor = shortlist.member[index]
        holder = board.held.rank[halves.place[donor]]
        for place in places:
            is_heavy = board.load[place] >= 0.7 * typical
            if is_heavy and describe(board, halves, OURS, board.expert[place], NONE, holder):
                best = better(board, halves, donor, best)
    return best


@stage
def forced_copy(board: Board, halves: Halves, rank: int, at_least: float) -> Trade:
    """A copy of the rank's heaviest replica, if that takes `at_least`, in place of the one that is missed least."""
    expert, heaviest = NONE, 0.0
    for place in range(rank * board.slots, (rank + 1) * board.slots):
        load = board.demand.mean[board.expert[place]] * board.share[place]
        if load > heaviest:
            expert, heaviest = board.expert[place], load
    best, least = no_move(0.0), heaviest
    if heaviest * board.fabric.slowness[rank] > at_least:
        for holder in board.order:
            for place in range(holder * board.slots, (holder + 1) * board.slots):
                share = board.share[place]
                thinned = board.demand.mean[board.expert[place]] * share / (1 - share) if share < 1 else np.inf
                if thinned < least:
                    move = judge(board, halves, place, expert, NONE)
                    if move.place != NONE:
                        best, least = move, thinned
    return best
