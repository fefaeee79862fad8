"""Sending experts from rank to rank."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from eplb.core import InvalidArgumentError
from eplb.worker._device import BACKENDS
from eplb.worker.agree import Membership

Transfers = Sequence[tuple[torch.Tensor, int]]


def check_transfer_group(group: Any, membership: Membership, device: torch.device) -> None:
    """Refuse an engine's group that cannot carry experts, then connect its ranks. All ranks call it together."""

    def check() -> None:
        if (group.rank(), group.size()) != (membership.rank, membership.size):
            raise InvalidArgumentError(
                f"this is rank {membership.rank} of {membership.size}, but rank {group.rank()} of {group.size()} in "
                "transfer_group. Make it of the expert-parallel ranks, in their order."
            )
        backends = dist.get_backend_config(group)
        if f"{device.type}:{BACKENDS[device.type]}" not in backends.split(","):
            raise InvalidArgumentError(
                f"transfer_group has the back ends {backends}, but weights on {device.type} need "
                f"{BACKENDS[device.type]}. Leave it out to send through host memory."
            )

    membership.together(check)
    # A group's first call must include every rank. It also connects each pair and allocates their buffers now.
    greetings = torch.zeros(membership.size, device=device)
    dist.all_to_all_single(torch.empty_like(greetings), greetings, group=group)


def start_exchange(group: Any, sends: Transfers, receives: Transfers) -> list[Any]:
    """Start one batch of `(row, rank within group)`; returns what to wait for."""
    if type(group) is dist.ProcessGroupGloo:  # unknown to torch.distributed's functions
        gloo: Any = group
        return [gloo.recv([row], peer, 0) for row, peer in receives] + [
            gloo.send([row], peer, 0) for row, peer in sends
        ]
    operations = [
        dist.P2POp(call, row, dist.get_global_rank(group, peer), group)
        for call, transfers in ((dist.irecv, receives), (dist.isend, sends))
        for row, peer in transfers
    ]
    return dist.batch_isend_irecv(operations) if operations else []
