"""The local search on one layer. `_board` says what it lowers, and `_moves` which moves it has."""

from typing import NamedTuple

import numpy as np

from eplb.planner._board import Board, expected_peak, lay_out, make, new_board
from eplb.planner._chains import NONE, link_all
from eplb.planner._halves import Halves, Trade, judge, new_halves, no_move
from eplb.planner._intrinsics import by_reference
from eplb.planner._jit import inline, kernel, part, stage
from eplb.planner._moves import DONORS_SEEN, Shortlist, best_copy, best_swap, forced_copy, glance, list_partners
from eplb.planner._problem import Demand, Effort, Fabric, Goal, Terms

LEAST_GAIN = 1e-6  # below this, rounding decides
CHAIN = 7  # the most moves that may pay only as a whole
MOST_LINKS = 64  # that are tried for one join
FAR = 0.01  # above the peak that would be enough, from which shaking is worth its time


class Notes(NamedTuple):
    halves: Halves
    places: np.ndarray  # of the rank in hand
    shortlist: Shortlist
    settled: np.ndarray  # [ranks] no move was found for it in this pass
    undo: np.ndarray  # [CHAIN, 3] the arguments of `make` that take a chain back
    leader: np.ndarray  # [ranks] a union-find forest of the ranks that share experts
    kept: np.ndarray  # [places] the layout that shaking goes on from
    best: np.ndarray  # [places] the best that it has found
    random: np.ndarray  # [1] the state of the generator


@inline
def _draw(notes: Notes, below: int) -> int:
    notes.random[0] = notes.random[0] * 48271 % 2147483647
    return notes.random[0] % below


@inline
def _list_places(board: Board, notes: Notes, rank: int, most: int) -> int:
    """List up to `most` places of a rank, from a random one on, and count them."""
    slot, count = _draw(notes, board.slots), min(board.slots, most)
    for index in range(count):
        notes.places[index] = rank * board.slots + slot
        slot = slot + 1 if slot + 1 < board.slots else 0
    return count


@part
def _try(board: Board, move: Trade, allowance: float) -> Trade:
    """Make `move` if its true change is below `allowance`. Returns its inverse with that change, or no move."""
    if move.place == NONE:
        return no_move(0.0)
    old = board.expert[move.place]
    change = move.toll + make(board, move.place, move.expert, move.back)
    if change < allowance:
        return Trade(change, -move.toll, move.place, old, move.back)
    make(board, move.place, old, move.back)
    return no_move(0.0)


@inline
def _swap_on(board: Board, notes: Notes, effort: Effort, places: np.ndarray, node: int, best: Trade) -> Trade:
    """The best swap of one of `places` with a rank of `node` (of any, for NONE), if it is better than `best`."""
    count = list_partners(board, notes.shortlist, places, node, effort.reach, effort.partners)
    return best_swap(board, notes.halves, places, notes.shortlist.member[:count], best)


@part
def _lighten(board: Board, notes: Notes, effort: Effort, rank: int, may_copy: bool) -> Trade:
    """Make the best move for `rank`, if one pays. Returns as `_try`."""
    places, own_node = notes.places[: _list_places(board, notes, rank, effort.places)], board.fabric.node[rank]
    node = own_node if board.terms.strict else NONE
    if effort.hasty and list_partners(board, notes.shortlist, places, node, effort.reach, 1) > 0:
        _, ours, theirs = glance(board, places, notes.shortlist.member[0])
        swap = judge(board, notes.halves, theirs, board.expert[ours], ours)
        if swap.change < -LEAST_GAIN:
            return _try(board, swap, -LEAST_GAIN)
    swap = _swap_on(board, notes, effort, places, node, no_move(-LEAST_GAIN))
    if board.terms.away_cost > 0:  # the partners above may all be on other nodes, where swaps cost more
        swap = _swap_on(board, notes, effort, places, own_node, swap)
    if may_copy and not (effort.hasty and swap.place != NONE):
        made = _try(board, best_copy(board, notes.halves, notes.shortlist, places, swap), -LEAST_GAIN)
        if made.place != NONE:
            return made
    return _try(board, swap, -LEAST_GAIN)


@stage
def _chain(board: Board, notes: Notes, effort: Effort, rank: int) -> bool:
    """Force a copy that does not pay alone, and keep it if the swaps that follow make up for it.

    With few slots on a rank, this is how replica counts change at all.
    """
    made, change, length = _try(board, forced_copy(board, notes.halves, rank, effort.chain_from), np.inf), 0.0, 0
    while made.place != NONE:
        change += made.change
        if change < -LEAST_GAIN:
            return True
        notes.undo[length, 0], notes.undo[length, 1], notes.undo[length, 2] = made.place, made.expert, made.back
        length += 1
        if length == CHAIN:
            break
        made = _lighten(board, notes, effort, board.order[-1], False)
    for index in range(length - 1, -1, -1):
        make(board, notes.undo[index, 0], notes.undo[index, 1], notes.undo[index, 2])
    return False


@part
def _descend(board: Board, notes: Notes, effort: Effort, may_copy: bool) -> bool:
    """One pass: lighten the heaviest rank that is not settled, until several in a row fail. True if any moved."""
    notes.settled[:] = False
    moved, failures = False, 0
    while failures < effort.patience and board.terms.room[-1] > 0:
        at = len(board.order) - 1
        while at > 0 and notes.settled[board.order[at]]:
            at -= 1
        rank = board.order[at]
        if at == 0 or board.burden[board.order[-1]] <= board.goal.enough:
            break
        made = _lighten(board, notes, effort, rank, may_copy)
        if made.place != NONE:
            notes.settled[board.held.rank[made.place]] = False
        if made.place != NONE or (may_copy and failures < 2 and _chain(board, notes, effort, rank)):
            moved, failures = True, 0
        else:
            notes.settled[rank], failures = True, failures + 1
    return moved


@stage
def _bring_home(board: Board, notes: Notes, effort: Effort) -> bool:
    """Swap experts that are away back to their group's node, where that pays. Returns whether any moved."""
    moved = False
    for place, rank in enumerate(board.held.rank):
        home = board.terms.home[board.expert[place]]
        if home != board.fabric.node[rank]:
            notes.places[0] = place
            swap = _swap_on(board, notes, effort, notes.places[:1], home, no_move(-LEAST_GAIN))
            moved |= _try(board, swap, -LEAST_GAIN).place != NONE
    return moved


@inline
def _leader_of(notes: Notes, rank: int) -> int:
    while notes.leader[rank] != rank:
        notes.leader[rank] = notes.leader[notes.leader[rank]]
        rank = notes.leader[rank]
    return rank


@stage
def _join(board: Board, notes: Notes, effort: Effort) -> bool:
    """Link two sets of ranks that share no expert, so that `split` can pass load between them. Returns whether it did.

    A replica that closes a cycle links nothing new. Swapping it with any slot of another set joins the two.
    """
    ranks, spare_links = len(board.order), 0
    for rank in range(ranks):
        notes.leader[rank] = rank
    for place, rank in enumerate(board.held.rank):
        first = board.held.first[board.expert[place]]
        ours, theirs = _leader_of(notes, rank), _leader_of(notes, board.held.rank[first])
        notes.leader[ours] = theirs
        if ours == theirs and place != first and spare_links < MOST_LINKS:
            notes.places[spare_links] = place
            spare_links += 1
    best = no_move(effort.join_worth)
    for link in range(spare_links):
        ours, found = _leader_of(notes, board.held.rank[notes.places[link]]), 0
        for partner in board.order:
            if found < effort.reach and _leader_of(notes, partner) != ours:
                notes.shortlist.member[found] = partner
                found += 1
        best = best_swap(board, notes.halves, notes.places[link : link + 1], notes.shortlist.member[:found], best)
    return _try(board, best, effort.join_worth).place != NONE


@stage
def _disturb(board: Board, notes: Notes) -> None:
    """A random swap, or a copy into a random donor: of any expert, or of one on the peak rank."""
    places, peak_rank, kind = len(board.expert), board.order[-1], _draw(notes, 7)
    if kind == 6:
        _try(board, forced_copy(board, notes.halves, peak_rank, 0.0), np.inf)
        return
    start, back = _draw(notes, places), NONE
    if kind == 0:
        back = _draw(notes, places)
        expert = board.expert[back]
    elif kind <= 3:
        expert = _draw(notes, len(board.demand.mean))
    else:
        expert = board.expert[peak_rank * board.slots + _draw(notes, board.slots)]
    for offset in range(places):
        place = (start + offset) % places
        is_open = back != NONE or board.share[place] < 1
        if is_open and _try(board, judge(board, notes.halves, place, expert, back), np.inf).place != NONE:
            return


@part
def _tolls(board: Board) -> float:
    tolls = 0.0
    for toll in board.toll:
        tolls += toll
    return tolls


@part
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for place, expert in enumerate(source):
        target[place] = expert


@stage
def _shake(board: Board, notes: Notes, effort: Effort, layout: np.ndarray) -> None:
    """Disturb the layout and descend again, going on from each result that is no worse, and end on the best."""
    kept, best = notes.kept, notes.best
    _copy(board.expert, kept)
    _copy(board.expert, best)
    least = cost = expected_peak(board) + _tolls(board)
    ceiling, stale = board.burden[board.order[-1]], 0
    for attempt in range(effort.shakes):
        if least <= board.goal.enough + FAR:
            break
        restart = stale > len(kept)
        for _ in range(len(kept) if restart else 1 + _draw(notes, 3)):
            _disturb(board, notes)
        _descend(board, notes, effort, attempt % 3 == 2)  # a copy often only takes the disturbance back
        now = expected_peak(board) + _tolls(board)
        stale = 0 if restart or now < cost - LEAST_GAIN else stale + 1
        if now < least and board.burden[board.order[-1]] <= ceiling:
            least = now
            _copy(board.expert, best)
        if restart or now <= cost + LEAST_GAIN:
            cost = now
            _copy(board.expert, kept)
        else:
            _copy(kept, board.expert)
            lay_out(board, layout)
    _copy(best, board.expert)
    lay_out(board, layout)


@part
def _run(whole_board: Board, all_notes: Notes, effort: Effort, layout: np.ndarray) -> float:
    board, notes = by_reference(whole_board), by_reference(all_notes)
    link_all(board.held_at_first, board.terms.origin)
    lay_out(board, layout)
    for _ in range(effort.passes):
        moved = _descend(board, notes, effort, True)
        if board.terms.away_cost > 0 and not effort.hasty:
            moved |= _bring_home(board, notes, effort)
        if not moved:
            break
    if effort.shakes > 0 and board.burden[board.order[-1]] > board.goal.enough + FAR:
        _shake(board, notes, effort, layout)
    if effort.join_worth > 0:
        while _join(board, notes, effort):
            pass
    return expected_peak(board) + _tolls(board)


@kernel
def search(layout: np.ndarray, demand: Demand, goal: Goal, fabric: Fabric, terms: Terms, effort: Effort) -> float:
    """Improve a valid `layout`, `[ranks, slots]`, in place, and return its cost."""
    ranks, slots = layout.shape
    longest = max(ranks, DONORS_SEEN) + 1
    notes = Notes(
        halves=new_halves(1 + max(slots, DONORS_SEEN)),
        places=np.empty(max(slots, MOST_LINKS), np.int64),
        shortlist=Shortlist(np.empty(longest, np.int64), np.empty(longest)),
        settled=np.empty(ranks, np.bool_),
        undo=np.empty((CHAIN, 3), np.int64),
        leader=np.empty(ranks, np.int64),
        kept=np.empty(layout.size, np.int64),
        best=np.empty(layout.size, np.int64),
        random=np.ones(1, np.int64),
    )
    return _run(new_board(layout, demand, goal, fabric, terms), notes, effort, layout)
