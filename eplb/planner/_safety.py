"""Second copies of experts, so that a layer outlives the loss of a rank or a node.

Ranks fall into *domains*, each of which may be lost whole. An expert is *safe* if two domains hold it.
"""

import numpy as np

from eplb.planner._pack import Bins


def protect(bins: Bins, domain: np.ndarray) -> None:
    """Make as many members of a full layout safe as its slots allow, the heaviest first. `domain` is `[ranks]`."""
    if domain[0] == domain[-1]:
        return
    layout, where = bins.layout, np.broadcast_to((domain - domain[0])[:, None], bins.layout.shape)
    copies = np.zeros((len(bins.mean), where.max() + 1), np.int32)  # [experts, domains]
    np.add.at(copies, (layout, where), 1)
    spread = (copies > 0).sum(1)

    def put(rank: int, slot: int, expert: int) -> None:
        for changed, step in ((layout[rank, slot], -1), (expert, 1)):
            copies[changed, where[rank, slot]] += step
            bins.replicas[changed] += step
            spread[changed] = np.count_nonzero(copies[changed])
        layout[rank, slot] = expert

    for expert in bins.members[spread[bins.members] == 1].tolist():
        is_donor = ((copies[layout, where] > 1) | (spread[layout] > 2)) & ~bins.pinned
        if not is_donor.any():
            return
        # What the loser's other replicas would then take, and so how much the slot is missed.
        loss = np.where(is_donor, bins.mean[layout] / np.maximum(bins.replicas[layout] - 1, 1), np.inf)
        own = copies[expert].argmax()
        elsewhere = where != own
        if (is_donor & elsewhere).any():
            rank, slot = divmod(int(np.where(elsewhere, loss, np.inf).argmin()), layout.shape[1])
            put(rank, slot, expert)
            continue
        # Only its own domain has slots to spare, so an expert that this domain lacks moves here and makes room.
        movable = np.argwhere(elsewhere & (copies[layout, own] == 0) & ~bins.pinned)
        if len(movable):
            rank, slot = movable[0].tolist()
            spare_rank, spare_slot = divmod(int(loss.argmin()), layout.shape[1])
            put(spare_rank, spare_slot, layout[rank, slot])
            put(rank, slot, expert)
