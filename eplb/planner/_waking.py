"""Splitting when a slot with any tokens costs `wake` tokens more. That is NP-hard, so this is a local search.

Slots are global here. `held` is each slot's expert, and `others` links each expert's slots in a ring.
"""

import numpy as np

from eplb.planner._jit import kernel, part

_MOVES_PER_RANK = 64  # bounds the time of a search


def split_with_wakes(counts: np.ndarray, layout: np.ndarray, wake: int, levelled: np.ndarray) -> np.ndarray:
    """Tokens `[ranks, slots]`. Never slower than `levelled`, the best split if waking were free."""
    # Sorted out here, since numba takes seconds to compile a sort.
    largest_first = (-counts).argsort(kind="stable")
    return _search(counts, largest_first, layout.ravel(), layout.shape[1], wake, levelled.ravel()).reshape(layout.shape)


@kernel
def _search(
    counts: np.ndarray, largest_first: np.ndarray, held: np.ndarray, slots: int, wake: int, levelled: np.ndarray
) -> np.ndarray:
    others, first = np.empty(len(held), np.int64), np.full(len(counts), -1)
    for slot, expert in enumerate(held):
        others[slot] = slot
        if expert >= 0 and first[expert] < 0:
            first[expert] = slot
        elif expert >= 0:
            others[slot], others[first[expert]] = others[first[expert]], slot

    # 1. One slot for each expert: those without a choice, then the largest first, each on its fastest holder.
    best, time = np.zeros(len(held), np.int64), np.zeros(len(held) // slots, np.int64)
    for has_choice in (False, True):
        for expert in largest_first:
            chosen, slot = first[expert], others[first[expert]]
            if (slot != chosen) != has_choice:
                continue
            while slot != first[expert]:
                if time[slot // slots] < time[chosen // slots]:
                    chosen = slot
                slot = others[slot]
            _add(best, time, chosen, counts[expert], slots, wake)
    peak = _lower_peak(best, others, slots, wake, np.bool_(False))  # a literal would be compiled for apart

    # 2. Let experts be divided, from that start and from the split with every replica awake.
    for tokens in (best.copy(), levelled.copy()):
        reached = _lower_peak(tokens, others, slots, wake, np.bool_(True))
        if reached < peak:
            best, peak = tokens, reached

    # 3. Waking costs energy and bandwidth even where it costs no time.
    _put_to_sleep(best, others, slots, wake)
    return best


@part
def _add(tokens: np.ndarray, time: np.ndarray, slot: int, amount: int, slots: int, wake: int) -> None:
    was_awake = tokens[slot] > 0
    tokens[slot] += amount
    time[slot // slots] += amount + wake * (int(tokens[slot] > 0) - int(was_awake))


@kernel
def _times(tokens: np.ndarray, slots: int, wake: int) -> np.ndarray:
    time = np.zeros(len(tokens) // slots, np.int64)
    for slot, count in enumerate(tokens):
        time[slot // slots] += count + wake * (count > 0)
    return time


@kernel
def _lower_peak(tokens: np.ndarray, others: np.ndarray, slots: int, wake: int, divide: np.bool_) -> int:
    """Relieve the slowest rank by ever smaller steps, in place. Returns the peak time."""
    time = _times(tokens, slots, wake)
    step = max((time.max() - time.sum() // len(time)) // 2, 1)
    for _ in range(_MOVES_PER_RANK * len(time)):
        rank = int(time.argmax())
        if not _relieve(tokens, time, others, slots, wake, divide, rank, time[rank] - step):
            step //= 2
        if not step:
            break
    return time.max()


@kernel
def _relieve(
    tokens: np.ndarray,
    time: np.ndarray,
    others: np.ndarray,
    slots: int,
    wake: int,
    divide: np.bool_,
    origin: int,
    goal: int,
) -> bool:
    """Find and apply a chain of moves after which `origin`, and every rank on the chain, takes at most `goal`.

    Each rank passes one expert's tokens to the next. The chain ends at a rank with room, which may be `origin`.
    """
    # For each rank reached: the move into it, its time above the goal after that move, and the chain's first move.
    giver, taker, amount, excess, opening, freed, queue = np.full((7, len(time)), -1)
    expanded = np.zeros(len(time), np.bool_)
    queue[0], excess[origin], reached = origin, time[origin] - goal, 1
    for position in range(len(time)):
        if position == reached:
            break
        rank = queue[position]
        expanded[rank] = True
        for slot in range(rank * slots, (rank + 1) * slots):
            if others[slot] == slot or slot == taker[rank] or not tokens[slot] or tokens[slot] + wake < excess[rank]:
                continue
            moved = min(tokens[slot], excess[rank]) if divide else tokens[slot]
            target = others[slot]
            while target != slot:
                to = target // slots
                over = time[to] + moved + wake * (tokens[target] == 0) - goal
                if to == origin and rank != origin and target != opening[rank]:
                    over -= freed[rank]
                elif expanded[to]:
                    over = 2**62
                if over <= 0:
                    while True:
                        _add(tokens, time, slot, -moved, slots, wake)
                        _add(tokens, time, target, moved, slots, wake)
                        if rank == origin:
                            return True
                        slot, target, moved, rank = giver[rank], taker[rank], amount[rank], giver[rank] // slots
                if not expanded[to] and (taker[to] < 0 or over < excess[to]):
                    if taker[to] < 0:
                        queue[reached] = to
                        reached += 1
                    giver[to], taker[to], amount[to], excess[to] = slot, target, moved, over
                    opening[to] = slot if rank == origin else opening[rank]
                    freed[to] = moved + wake * (moved == tokens[slot]) if rank == origin else freed[rank]
                target = others[target]
    return False


@kernel
def _put_to_sleep(tokens: np.ndarray, others: np.ndarray, slots: int, wake: int) -> None:
    """Empty each slot whose tokens fit into its expert's other waking slots without raising the peak."""
    time = _times(tokens, slots, wake)
    peak, searching = time.max(), True
    while searching:
        searching = False
        for slot in range(len(tokens)):
            if others[slot] == slot or not tokens[slot]:
                continue
            trial, trial_time, left = tokens.copy(), time.copy(), tokens[slot]
            _add(trial, trial_time, slot, -left, slots, wake)
            target = others[slot]
            while target != slot:
                taken = min(left, peak - trial_time[target // slots]) * (trial[target] > 0)
                _add(trial, trial_time, target, taken, slots, wake)
                left, target = left - taken, others[target]
            if not left:
                for changed, count in enumerate(trial):
                    tokens[changed] = count
                time, searching = trial_time, True
