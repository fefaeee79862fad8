"""Connecting to a Ray cluster or starting a private one, and reserving room on it."""

import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any
from unittest import mock

import psutil

from eplb.cluster._hosts import host_problem
from eplb.core import InvalidArgumentError

ACCELERATORS = {"cuda": "GPU", "npu": "NPU"}
_SMALLEST_STORE = 80 << 20
_CONNECT_SECONDS = 10
_PLACEMENT_SECONDS = 60


@contextmanager
def loopback_ray() -> Iterator[Any]:
    """Import Ray so that the nodes started in this block listen on loopback and contact nothing outside."""
    # Despite its name, this is Ray's switch for single-machine use on every system.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray = _import_ray()
    # With the dashboard and usage statistics off, Ray still starts a process that asks cloud metadata services.
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield ray


@contextmanager
def connected(address: str | None, cpus: int, store_bytes: int = 0) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address` or else to a private Ray that ends with the block."""
    options = {"logging_level": logging.ERROR}
    with ExitStack() as stack:
        # Ray prints what its workers print, and standard output is for our result.
        stack.enter_context(redirect_stdout(sys.stderr))
        host = _reach(address) if address and address != "auto" else None
        on_loopback = address is None or host == "localhost" or str(host).startswith("127.")
        ray = stack.enter_context(loopback_ray()) if on_loopback else _import_ray()
        private: dict[str, Any] = {}
        if address is None:
            # Otherwise Ray would make a token and leave it in the user's home.
            os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
            # Ray puts its sockets there, and their paths may have 107 bytes.
            short = None if len(tempfile.gettempdir()) < 24 else "/tmp"
            folder = tempfile.TemporaryDirectory(prefix="eplb-", dir=short, ignore_cleanup_errors=True)
            store_bytes = min(store_bytes, psutil.virtual_memory().available // 2)
            private = {"num_cpus": cpus, "object_store_memory": _SMALLEST_STORE + store_bytes}
            private |= {"include_dashboard": False, "_temp_dir": stack.enter_context(folder)}
        stack.callback(ray.shutdown)
        try:
            ray.init(address or "local", **options, **private)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise InvalidArgumentError(f"cannot use Ray at {address or 'this machine'}: {error}") from error
        yield ray


@contextmanager
def reserved(ray: Any, device: str, nodes: Sequence[str | None], may_grow: bool) -> Iterator[Any]:
    """A placement group with a core and a device for each of `nodes`: an address, or None for any node."""
    alive = sorted({node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]})
    for node in (node for node in nodes if node and node not in alive):
        raise InvalidArgumentError(f"Ray has no node at {node}. Its nodes are at {', '.join(alive)}.")
    each = {"CPU": 1} | ({ACCELERATORS[device]: 1} if device in ACCELERATORS else {})
    group = ray.util.placement_group([each | ({f"node:{node}": 0.001} if node else {}) for node in nodes], "PACK")
    try:
        total = ray.cluster_resources()
        possible = may_grow or all(total.get(name, 0) >= len(nodes) for name in each)
        if not (possible and group.wait(_PLACEMENT_SECONDS)):
            free = ", ".join(f"{ray.available_resources().get(name, 0):g} {name}" for name in each)
            raise InvalidArgumentError(
                f"Ray has no room for {len(nodes)} ranks of one {' and one '.join(each)} each"
                f"{' on the nodes given' if any(nodes) else ''}: {free} free. Add nodes, or use fewer ranks."
            )
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _reach(address: str) -> str:
    """The address's host, once it answers. Ray itself would retry for minutes."""
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if host_problem(host) or not (port.isdecimal() and int(port) < 65536):
        raise InvalidArgumentError(f"{address!r} is not a Ray address. Give the head's HOST:PORT, or auto.")
    try:
        socket.create_connection((host, int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InvalidArgumentError(
            f"no Ray cluster answers at {address}: {error.strerror or error}. Give its head's HOST:PORT."
        ) from error
    return host


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError as error:
        raise InvalidArgumentError("this needs Ray. Install eplb's `ray` extra: pip install '.[ray]'.") from error
    return ray
