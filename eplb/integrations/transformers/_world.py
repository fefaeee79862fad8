"""Joining the other processes that torchrun started."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist

from eplb.core import InvalidArgumentError, group_options
from eplb.worker import BACKENDS, device_api, resolve_device


def join_world(group: Any, device: str | torch.device) -> torch.device:
    """Start the process group if a launcher made several ranks and nobody has yet. Returns this rank's device.

    Without one, each process would be rank 0 of 1 and hold every expert.
    """
    ranks = os.environ.get("WORLD_SIZE", "1")
    if group is not None or dist.is_initialized() or ranks in ("", "0", "1"):
        return resolve_device(device)
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InvalidArgumentError(
            f"WORLD_SIZE is {ranks}, but there is no process group, and without {' and '.join(missing)} none can be "
            "started. Use torchrun, call torch.distributed.init_process_group first, or unset WORLD_SIZE."
        )
    bare = str(device) in BACKENDS
    own = resolve_device(f"{device}:{os.environ.get('LOCAL_RANK', 0)}" if bare else device)
    if api := device_api(own):
        api.set_device(own)
    backend = BACKENDS[own.type]
    dist.init_process_group(backend, pg_options=group_options("dispatch", backend))
    atexit.register(_leave_world)
    return own


def _leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
