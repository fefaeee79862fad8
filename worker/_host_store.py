"""Every expert, once per host, in memory that the host's ranks share."""

import ctypes
import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from eplb.core import TransferError

from ._device import Device
from ._engine import Engine, Weights
from ._membership import Membership
from ._rows import RowFormat

_CLOSE_ON_EXEC = 1
_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroup v2 and v1: the folder, the limit, the usage, and the usage that is only page cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def machine_name() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return secrets.token_hex(8)


def host_name() -> str:
    """The same for processes that share a machine, a container and a user, and so can open each other's memory."""
    try:
        return f"{machine_name()}/{os.readlink('/proc/self/ns/pid')}/{os.readlink('/proc/self/ns/net')}/{os.getuid()}"
    except OSError:
        return secrets.token_hex(8)


def _cgroup_room() -> float:
    """What the tightest cgroup around this process has left. Page cache counts as free, since it gives way."""
    own = {"": Path(), "memory": Path()}
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(controllers.split(","), Path(path.lstrip("/")))
    room = float("inf")
    for controller, limit, usage, cache in _CGROUP_FILES:
        for level in (own[controller], *own[controller].parents):
            folder = _CGROUPS / controller / level
            with suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                room = min(room, free + sum(int(stat.get(name, 0)) for name in cache))
    return room


def lack_of_room(size: int, group: Membership) -> str:
    """What stands against this rank's taking `size` bytes while the others take theirs, or "".

    All ranks call it together, before any has touched its memory.
    """
    machine, host = machine_name(), host_name()
    claims = group.gather([machine, host, size])
    for where, needed, free in (
        ("container", sum(claim[2] for claim in claims if claim[1] == host), _cgroup_room()),
        ("machine", sum(claim[2] for claim in claims if claim[0] == machine), psutil.virtual_memory().available),
    ):
        if needed > free:
            return f"needs {needed / 1e9:.1f} GB of memory in this {where}, but {free / 1e9:.1f} GB is free"
    return ""


def find_hosts(group: Membership) -> list[int]:
    """For each rank, the first rank on its host."""
    names = group.gather(host_name())
    return [names.index(name) for name in names]


def nameless_file(label: bytes) -> int:
    """The descriptor of a file in memory."""
    # Through libc, because conda's builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label, _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise TransferError(f"cannot make a file in memory for {label.decode()}: {os.strerror(ctypes.get_errno())}.")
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
        opened.append(nameless_file(b"eplb-store"))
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
        memory = group.together(map_memory)
        with suppress(OSError):
            memory.madvise(mmap.MADV_DONTDUMP)  # a core dump would otherwise hold the whole model
        return torch.frombuffer(memory, dtype=torch.uint8)
    finally:
        for descriptor in opened:
            os.close(descriptor)


class HostStore:
    """Filled from the ranks' slots, so it holds the weights as they are served, repacked or not."""

    def __init__(self, formats: Sequence[RowFormat], experts: int, group: Membership, hosts: Sequence[int]) -> None:
        self._formats, self._group, self._hosts = formats, group, hosts
        sizes = [experts * form.size for form in formats]
        # For each layer, `[experts, bytes]`.
        self.rows = [part.view(experts, -1) for part in shared_bytes(sum(sizes), group, hosts).split(sizes)]

    def regroup(self, group: Membership, hosts: Sequence[int]) -> None:
        """Go on with ranks that all had a part in this store or in another host's."""
        self._group, self._hosts = group, hosts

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
                form.pack(weights, slot, self.rows[layer][expert])
        device.finish()
        for _, expert in own if checksum else []:
            row = self.rows[layer][expert]
            form.seal(row).copy_(form.checksum(row, expert))

    def _send_to_other_hosts(self, layer: int, layout: np.ndarray, experts: int) -> None:
        rank, firsts = self._group.rank, sorted(set(self._hosts))
        # One order on all ranks, so these blocking calls cannot wait on each other in a circle.
        for expert in range(experts if len(firsts) > 1 else 0):
            holders = np.nonzero(layout == expert)[0].tolist()
            for first in sorted(set(firsts) - {self._hosts[holder] for holder in holders}):
                if rank == holders[0]:
                    self._group.gloo.send([self.rows[layer][expert]], first, 0).wait()
                elif rank == first:
                    self._group.gloo.recv([self.rows[layer][expert]], holders[0], 0).wait()
