"""Cutting a plan into commits that fit the staging pool, each a valid layout. Every rank gets the same cut."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from eplb.core import InvalidArgumentError, check_layout, keep_slots


class Move(NamedTuple):
    layer: int
    rank: int
    slot: int
    expert: int  # -1 empties the slot, which takes no copy
    sender: int  # -1 when experts come from the host store


def check_target(
    layout: ArrayLike, experts: int, shape: tuple[int, ...], widths: Sequence[int] | None, allow_twice: bool = False
) -> np.ndarray:
    """Return `layout` once the slots can hold it. `widths` is each layer's slots, or None if none may be empty."""
    checked = check_layout(layout, experts, allow_twice=allow_twice, allow_empty=True)
    if checked.shape != shape:
        raise InvalidArgumentError(f"the layout has shape {checked.shape}, but [layers, ranks, slots] is {shape} here.")
    if widths is None and checked.min() < 0:
        raise InvalidArgumentError(
            "the layout has empty slots (-1), but this engine's tables do not take them (Engine.can_drain is false)."
        )
    for layer, width in enumerate(widths or ()):
        if (checked[layer, :, width:] >= 0).any():
            raise InvalidArgumentError(
                f"layer {layer} has {width} slots on a rank, but the layout uses more. Pad it with -1 at the end."
            )
    return checked


class _Budget:
    """What each rank receives and sends in one commit."""

    def __init__(self, ranks: int, capacity: int, hosts: Sequence[int] | None) -> None:
        self._capacity, self._hosts = capacity, hosts
        self._received, self._sent = [0] * ranks, [0] * ranks
        self.moves: list[Move] = []

    def take(self, layer: int, live: np.ndarray, changes: list[tuple[int, int, int]]) -> bool:
        """Add all the changes `(rank, slot, expert)`, or none if they do not fit."""
        received, sent, moves = self._received.copy(), self._sent.copy(), []
        for rank, slot, expert in changes:
            sender = -1
            if expert >= 0 and (hosts := self._hosts):
                holders = np.nonzero(live == expert)[0].tolist()
                sender = min((sent[h] >= self._capacity, hosts[h] != hosts[rank], sent[h], h) for h in holders)[-1]
                sent[sender] += 1
            received[rank] += expert >= 0
            moves.append(Move(layer, rank, slot, expert, sender))
        if max(*received, *sent) > self._capacity:
            return False
        self._received, self._sent = received, sent
        self.moves += moves
        return True


def _chains(live: np.ndarray, target: np.ndarray) -> Iterator[list[tuple[int, int, int]]]:
    """Groups of changes that lose no expert and give each rank at most one."""
    layout = live.copy()
    while (changed := np.argwhere((wanted := keep_slots(layout, target)) != layout)).size:
        rank, slot = changed[0].tolist()
        chain = [(rank, slot, int(wanted[rank, slot]))]
        # An expert's last copy may leave only if it arrives somewhere else in the same commit.
        while (leaving := int(layout[rank, slot])) >= 0 and np.count_nonzero(layout == leaving) == 1:
            rank, slot = np.argwhere(wanted == leaving)[0].tolist()
            visited = [change[0] for change in chain]
            if rank in visited:
                start = visited.index(rank)
                chain = [(rank, chain[start][1], leaving), *chain[start + 1 :]]
                break
            chain.append((rank, slot, leaving))
        for rank, slot, expert in chain:
            layout[rank, slot] = expert
        yield chain


def next_moves(live: np.ndarray, target: np.ndarray, capacity: int, hosts: Sequence[int] | None = None) -> list[Move]:
    """The next commit towards `target`; none once every rank holds its experts of it.

    No rank receives more than `capacity` experts. With `hosts`, the host of each rank, experts come from other
    ranks: from the same host if possible, and no rank sends more than `capacity`, which must then be 2 or more.
    """
    budget = _Budget(live.shape[1], capacity, hosts)
    for layer in np.flatnonzero((np.sort(live) != np.sort(target)).any((1, 2))).tolist():
        wanted = keep_slots(live[layer], target[layer])
        changes = [(r, s, int(wanted[r, s])) for r, s in np.argwhere(live[layer] != wanted).tolist()]
        if budget.take(layer, live[layer], changes):
            continue
        # A layer is cut only when it is too large alone: half a layer's moves can be worse than none.
        if not budget.moves:
            for chain in _chains(live[layer], wanted):
                if not budget.take(layer, live[layer], chain):
                    break
        break
    return budget.moves
