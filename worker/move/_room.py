"""Whether the ranks' host memory would hold what they are about to allocate."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

import psutil

from eplb.worker.agree import Membership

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
