"""Sending experts from rank to rank."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from eplb.core import group_options
from eplb.worker.agree import Membership

Transfers = Sequence[tuple[torch.Tensor, int]]


def device_group(membership: Membership, device: torch.device) -> Any:
    """A second group of the same ranks and backend, with the network priority of migration."""
    group, timeout = membership.engine_group or dist.group.WORLD, membership.timeout
    members, backend = dist.get_process_group_ranks(group), dist.get_backend(group)
    subset = len(members) < dist.get_world_size()
    if subset:
        # torch names such a group by this count, and ranks that differ in it would never meet.
        made_so_far = len(dist.distributed_c10d._world.pg_names)  # noqa: SLF001
        membership.check_same({'their number of process groups, which source="peer" needs': made_so_far})
    options = group_options("migration", backend)
    made = dist.new_group(members, timedelta(seconds=timeout), backend, options, use_local_synchronization=subset)
    # A group's first call must include every rank. It also connects each pair and allocates their buffers now.
    greetings = torch.zeros(len(members), device=device)
    dist.all_to_all_single(torch.empty_like(greetings), greetings, group=made)
    return made


def start_exchange(group: Any, sends: Transfers, receives: Transfers) -> list[Any]:
    """Start one batch of `(row, rank within group)`; returns what to wait for.

    Call it from the forward thread, between steps. Device collectives that two threads start in different orders
    on different ranks deadlock.
    """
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
