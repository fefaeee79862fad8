"""Every expert, once per host, in memory that the host's ranks share."""

import ctypes
import mmap
import os
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from eplb.core import TransferError
from eplb.worker._device import Device
from eplb.worker._engine import Engine, Weights
from eplb.worker.agree import Membership
from eplb.worker.move._room import host_name, lack_of_room
from eplb.worker.move._rows import RowFormat

_CLOSE_ON_EXEC = 1


def find_hosts(group: Membership) -> list[int]:
    """For each rank, the first rank on its host."""
    names = group.gather(host_name())
    return [names.index(name) for name in names]


def _nameless_file() -> int:
    # Through libc, because conda's builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"eplb-store", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise TransferError(f'cannot make the host store: {os.strerror(ctypes.get_errno())}. Use source="peer".')
    return descriptor


def shared_bytes(size: int, group: Membership, hosts: Sequence[int]) -> torch.Tensor:
    """`size` bytes that a host's ranks share. The memory has no name, so no crash can leave it behind."""
    first = hosts[group.rank]
    opened: list[int] = []
    lack = lack_of_room(size if group.rank == first else 0, group)

    def create() -> str:
        if group.rank != first:
            return ""
        if lack:
            raise TransferError(f'the host store {lack}. Use source="peer", which keeps no host copy.')
        if hosts.count(first) == 1:
            return ""
        opened.append(_nameless_file())
        os.ftruncate(opened[0], size)
        return f"/proc/{os.getpid()}/fd/{opened[0]}"

    def map_memory() -> mmap.mmap:
        if not path:
            return mmap.mmap(-1, size)
        try:
            opened.append(os.open(path, os.O_RDWR))
            return mmap.mmap(opened[-1], size)
        except OSError as error:
            raise TransferError(f'cannot map the host store of rank {first}: {error}. Use source="peer".') from error

    try:
        path = group.gather(group.together(create))[first]
        return torch.frombuffer(group.together(map_memory), dtype=torch.uint8)
    finally:
        for descriptor in opened:
            os.close(descriptor)


class HostStore:
    """Filled from the ranks' slots, so it holds the weights as they are served, repacked or not."""

    def __init__(self, formats: Sequence[RowFormat], experts: int, group: Membership, hosts: Sequence[int]) -> None:
        self._formats, self._group, self._hosts = formats, group, hosts
        self._starts = [0, *accumulate(experts * row.size for row in formats)]
        self._memory = shared_bytes(self._starts[-1], group, hosts)

    def regroup(self, group: Membership, hosts: Sequence[int]) -> None:
        """Go on with ranks that all had a part in this store or in another host's."""
        self._group, self._hosts = group, hosts

    def row(self, layer: int, expert: int) -> torch.Tensor:
        size = self._formats[layer].size
        start = self._starts[layer] + expert * size
        return self._memory[start : start + size]

    def fill(self, engine: Engine, layout: np.ndarray, device: Device, checksum: bool) -> None:
        """Copy every expert in. All ranks call it together."""
        for layer, held in enumerate(layout):
            self._group.together(lambda: self._write_own(layer, held, engine.weights(layer), device, checksum))  # noqa: B023
            self._send_to_other_hosts(layer, held, engine.num_experts)
        self._group.gather(None)

    def _write_own(self, layer: int, layout: np.ndarray, weights: Weights, device: Device, checksum: bool) -> None:
        rank, form = self._group.rank, self._formats[layer]
        form.check(weights)
        earlier = {-1} | {e for other in range(rank) if self._hosts[other] == self._hosts[rank] for e in layout[other]}
        own = [(slot, expert) for slot, expert in enumerate(layout[rank].tolist()) if expert not in earlier]
        with device.side(after=device.mark()):
            for slot, expert in own:
                form.pack(weights, slot, self.row(layer, expert))
        device.finish()
        for _, expert in own if checksum else []:
            row = self.row(layer, expert)
            form.seal(row).copy_(form.checksum(row, expert))

    def _send_to_other_hosts(self, layer: int, layout: np.ndarray, experts: int) -> None:
        rank, firsts = self._group.rank, sorted(set(self._hosts))
        # One order on all ranks, so these blocking calls cannot wait on each other in a circle.
        for expert in range(experts if len(firsts) > 1 else 0):
            holders = np.nonzero(layout == expert)[0].tolist()
            for first in sorted(set(firsts) - {self._hosts[holder] for holder in holders}):
                if rank == holders[0]:
                    self._group.gloo.send([self.row(layer, expert)], first, 0).wait()
                elif rank == first:
                    self._group.gloo.recv([self.row(layer, expert)], holders[0], 0).wait()
