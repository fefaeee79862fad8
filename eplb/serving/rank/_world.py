"""Joining the ranks' process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from eplb.cluster import group_options
from eplb.worker import BACKENDS, device_api, resolve_device


def own_device(kind: str) -> torch.device:
    return resolve_device(f"{kind}:{os.environ.get('LOCAL_RANK', 0)}")


def bound_store(host: str, port: int, rank: int, ranks: int, descriptor: int | None) -> Any:
    """The ranks' store, which rank 0 serves on the listening socket `descriptor`."""
    # In torch 2.6 only the store without libuv takes a socket that is already bound.
    return dist.TCPStore(host, port, ranks, rank == 0, master_listen_fd=descriptor, use_libuv=False)


@contextmanager
def joined(kind: str, rank: int, ranks: int, store: Any = None) -> Iterator[None]:
    """Be one rank of the world, met through `store` or else torchrun's variables. LOCAL_RANK picks the device."""
    torch.set_num_threads(1)
    device = own_device(kind)
    if api := device_api(device):
        api.set_device(device)
    backend = BACKENDS[kind]
    options = group_options("dispatch", backend)
    dist.init_process_group(backend, None, timedelta(minutes=30), ranks, rank, store, pg_options=options)
    yield
    dist.destroy_process_group()
