"""The ranks and the scheduler as Ray actors in one placement group."""

import os
import queue
import secrets
import socket
import tempfile
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from eplb.cluster import ACCELERATORS, connected, identify, reserved
from eplb.core import EplbError, RankError, atomic_write
from eplb.serving._config import RunConfig
from eplb.serving._spawn import Progress, rank_entry

# An actor has its node's environment, so the settings that shape a run are carried over from here.
_CARRIED = ("EPLB_QOS_", "QOS_", "EPLB_TLS_CA")


def launch_on_ray(config: RunConfig, address: str | None, key: str | None, progress: Progress) -> dict[str, Any]:
    """`key` is for `config.scheduler`; a scheduler actor gets a random one."""
    if config.model and Path(config.model).exists():
        config = replace(config, model=str(Path(config.model).resolve()))
    progress({"phase": "connecting to Ray" if address else "starting Ray"})
    with RayRanks(address, config.device, [None] * config.ranks) as ranks:
        scheduler = config.scheduler
        if config.balance and not scheduler:
            progress({"phase": "starting the scheduler (the first start compiles the planner)"})
            key = secrets.token_hex(32)
            scheduler = ranks.start_scheduler(key)
        progress({"phase": f"starting {config.ranks} ranks"})
        arguments = {"config": asdict(config), "scheduler": scheduler, "key": key}
        summary, recording = ranks.run(f"{__name__}:serve_and_record", arguments, progress)[0]
    if config.record:
        with atomic_write(config.record) as file:
            file.write(recording)
    return {**summary, "rank_hosts": ranks.hosts, "rank_nodes": ranks.node_ids}


def serve_and_record(config: dict[str, Any], **arguments: Any) -> tuple[dict[str, Any], bytes]:
    """Rank 0 may be on another machine than the user, so it hands its recording back."""
    with tempfile.TemporaryDirectory(prefix="eplb-") as folder:
        path = Path(folder, "load.npz")
        summary = rank_entry(config | {"record": config["record"] and str(path)}, **arguments)
        return summary, path.read_bytes() if path.exists() else b""


class RayRanks:
    """Like `RankProcesses`, on Ray. `nodes` has an address for each rank, or None to let Ray choose."""

    def __init__(
        self, address: str | None, device: str, nodes: Sequence[str | None], spare_cpus: int = 0, store_bytes: int = 0
    ) -> None:
        self._address, self._device, self._nodes = address, device, nodes
        self._private_size = len(nodes) + spare_cpus, store_bytes

    def __enter__(self) -> "RayRanks":
        with ExitStack() as stack:
            self._ray = ray = stack.enter_context(connected(self._address, *self._private_size))
            # Removing the group also ends its actors.
            self._group = stack.enter_context(reserved(ray, self._device, self._nodes, bool(self._address)))
            resources = {ACCELERATORS[self._device]: 1} if self._device in ACCELERATORS else {}
            options = {"num_cpus": 1, "num_gpus": resources.pop("GPU", 0), "resources": resources, "max_concurrency": 2}
            env = {name: value for name, value in os.environ.items() if name.startswith(_CARRIED)}
            actors = [self._actor(_Rank, bundle, **options).remote(env) for bundle in range(len(self._nodes))]
            ids, hosts = zip(*self._get([actor.node.remote() for actor in actors]), strict=True)
            # A node's ranks are consecutive, as the planner assumes.
            order = sorted(range(len(actors)), key=lambda bundle: 0 if any(self._nodes) else ids.index(ids[bundle]))
            self._actors, self.hosts, self.node_ids = ([items[i] for i in order] for items in (actors, hosts, ids))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_scheduler(self, key: str) -> str:
        """Beside rank 0. Ray restarts it on the same port if it dies, and the ranks reconnect."""
        address = self.hosts[0], self._get(self._actors[0].free_port.remote())
        self._scheduler = self._actor(_Scheduler, 0, num_cpus=0, max_restarts=-1).remote(address, key)
        return self._get(self._scheduler.address.remote())

    def run(self, entry: str, arguments: dict[str, Any], progress: Callable[[Any], None]) -> list[Any]:
        """Call "module:function" with `arguments` and `progress` on every rank; returns the results by rank."""
        store = self.hosts[0], self._get(self._actors[0].listen.remote())
        calls = [
            actor.run.remote(entry, arguments, self._device, rank, len(self._actors), store)
            for rank, actor in enumerate(self._actors)
        ]
        pending = calls
        while pending:
            done, pending = self._ray.wait(pending, num_returns=len(pending), timeout=0.2)
            # A rank that dies takes the others' collectives with it, so look for the dead before the failed.
            for rank, actor in enumerate(self._actors):
                for event in self._get(actor.events.remote(), f"rank {rank} at {self.hosts[rank]}"):
                    progress(event)
            for call in done:
                kind, value = self._get(call)
                if kind != "result":
                    raise (
                        EplbError(value)
                        if kind == "refused"
                        else RankError(f"rank {calls.index(call)} failed:\n{value}")
                    )
        return [value for _, value in self._get(calls)]

    def _actor(self, kind: type, bundle: int, **options: Any) -> Any:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        return self._ray.remote(kind).options(scheduling_strategy=strategy, **options)

    def _get(self, calls: Any, who: str = "a Ray actor") -> Any:
        try:
            return self._ray.get(calls)
        except self._ray.exceptions.RayError as error:
            raise RankError(f"{who} died, or eplb is not installed on its node: {error}") from error


class _Rank:
    def __init__(self, env: dict[str, str]) -> None:
        import ray

        self._node_id, self._host = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._descriptor: int | None = None
        # Ray shows an actor its own device alone.
        os.environ.update(env, LOCAL_RANK="0")
        if not os.environ.get("GLOO_SOCKET_IFNAME"):
            os.environ["GLOO_SOCKET_IFNAME"] = identify([self._host], 0)[1]
        for name in ("NCCL_SOCKET_IFNAME", "HCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, os.environ["GLOO_SOCKET_IFNAME"])

    def node(self) -> tuple[str, str]:
        return self._node_id, self._host

    def free_port(self) -> int:
        with socket.create_server((self._host, 0)) as probe:
            return probe.getsockname()[1]

    def listen(self) -> int:
        # Bound here, because torch's store would listen on every address.
        listener = socket.create_server((self._host, 0))
        port, self._descriptor = listener.getsockname()[1], listener.detach()
        return port

    def events(self) -> list[Any]:
        return [self._events.get() for _ in range(self._events.qsize())]

    def run(
        self, entry: str, arguments: dict[str, Any], device: str, rank: int, ranks: int, address: tuple[str, int]
    ) -> tuple[str, Any]:
        from eplb.serving.rank import bound_store, joined

        # Neither is closed: leaving early would break the collectives of ranks that are still at work.
        self._open = ExitStack()
        try:
            self._store = bound_store(*address, rank, ranks, self._descriptor)
            self._open.enter_context(joined(device, rank, ranks, self._store))
            return "result", resolve_name(entry)(**arguments, progress=self._events.put)
        except EplbError as error:
            return "refused", str(error)
        except Exception:
            return "crashed", traceback.format_exc()


class _Scheduler:
    def __init__(self, address: tuple[str, int], key: str) -> None:
        from eplb.scheduler import Options, start_daemon

        self._daemon = start_daemon(address, key.encode(), Options.from_keywords({}))

    def address(self) -> str:
        return self._daemon.address
