"""What all ranks do together when an engine loads other weights into its slots."""

import numpy as np
from numpy.typing import ArrayLike

from eplb.core import InvalidArgumentError, TransferError
from eplb.wire import plan_id
from eplb.worker._slots import Slots
from eplb.worker._term import Term


def take_up_weights(slots: Slots, term: Term, stopped: bool) -> None:
    """Confirm that all ranks hold one layout, and copy the new weights into the host store."""
    membership, live = slots.membership, term.migration.live
    slots.stale = "a reload did not complete on all ranks, so nothing moves until one does"
    slots.wait_for_device()
    with membership.jointly():
        mine = [plan_id(0, live.layout), live.version, stopped, bool(slots.unknown.any())]
        digests, versions, stops, unknown = zip(*membership.gather(mine), strict=True)
        if len(set(digests)) > 1 or any(unknown):
            slots.doubt = "the ranks resumed with different layouts"
            raise InvalidArgumentError(f"{slots.doubt}. Give all of them the one that their slots hold.")
        slots.doubt = ""
        term.migration.adopt(live.layout, max(versions))
        term.start_afresh()
        # A rank that has stopped blocks every commit, and may have let go of its store.
        if any(stops):
            slots.stale = "the last reload was not taken up, since a rank has stopped balancing"
            return
        slots.match_replicas(live.layout)
        slots.staging.refresh(live.layout, True)
    slots.stale = ""


def rearrange(slots: Slots, term: Term, layout: ArrayLike, closed: bool) -> None:
    membership, live = slots.membership, term.migration.live

    def check() -> np.ndarray:
        wanted = slots.check_layout(layout)
        obstacle = slots.doubt or slots.stale or ("the balancer is closed" if closed else "")
        if obstacle and not np.array_equal(wanted, live.layout):
            raise TransferError(f"the experts cannot be moved: {obstacle}.")
        return wanted

    slots.wait_for_device()
    with membership.jointly():
        wanted = membership.together(check)
        membership.check_same({"their layouts": [plan_id(0, each) for each in (live.layout, wanted)]})
        if np.array_equal(wanted, live.layout):
            return
        if any(membership.gather(term.migration.unlinked)):
            slots.staging.open(live.layout, membership, keep=True)
        slots.doubt, slots.unknown[:] = "its experts were rearranged only in part", True
        slots.rearrange(live.layout, wanted)
        slots.doubt, slots.unknown[:] = "", False
        term.migration.adopt(wanted, live.version + 1)
