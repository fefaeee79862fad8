"""One rank of `eplb run --elastic`. It serves in one group after another, as its parent forms them."""

import gc
import json
import os
import queue
import socket
import stat
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from eplb.core import EplbError, FormatError, InvalidArgumentError
from eplb.serving._config import BUILT_IN_EXPERTS, RunConfig
from eplb.serving.rank._text import TextWorkload
from eplb.serving.rank._toy import ToyWorkload
from eplb.wire import parse_address
from eplb.worker import Balancer, attach, start_layout
from eplb.worker.native import moe_layers

_TIMEOUT = timedelta(seconds=60)  # for a rank that is alive, and may be loading the model
_CONNECT_TIMEOUT = timedelta(seconds=3)  # a store that does not answer by then has died with its rank
_SECONDS_TO_NOTICE = 1.0  # a death, by itself


class _Orders:
    """The parent's orders. They are read on a thread of their own, since the rank may be waiting for a dead one."""

    def __init__(self, lines: "queue.SimpleQueue[str]", scheduler: str | None) -> None:
        self._lines, self._scheduler_port = lines, parse_address(scheduler)[1] if scheduler else None
        self._orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._in_no_group = threading.Event()
        self._in_no_group.set()
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while True:
            order = json.loads(self._lines.get())
            if "place" in order:
                self._in_no_group.clear()
            self._orders.put(order)
            # The next place passes through this thread too, so no connection of the next group is cut.
            while order.get("broken") and not self._in_no_group.wait(_SECONDS_TO_NOTICE):
                _cut_connections(spared_port=self._scheduler_port)

    @property
    def pending(self) -> bool:
        return not self._orders.empty()

    def next_place(self, say_ready: Callable[[], None]) -> dict[str, Any] | None:
        """Or nothing, at the end of the run."""
        self._in_no_group.set()
        say_ready()
        while "leave" in (order := self._orders.get()):
            pass
        return None if "stop" in order else order


def _cut_connections(spared_port: int | None) -> None:
    """End this process's waits for the store and for other ranks. torch has no call that does."""
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # closed meanwhile, or listening
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            with socket.socket(fileno=os.dup(number)) as link:
                if link.family in (socket.AF_INET, socket.AF_INET6):
                    (host, port, *_), own_host = link.getpeername(), link.getsockname()[0]
                    if host == own_host and port != spared_port:
                        link.shutdown(socket.SHUT_RDWR)


class _ElasticRank:
    def __init__(
        self, config: RunConfig, options: dict[str, Any], descriptor: int, seed: int, send: Callable[[str, Any], None]
    ) -> None:
        self._config, self._options, self._seed, self._send = config, options, seed, send
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            port = listener.getsockname()[1]
        # Any rank may become rank 0, and its store must then answer at once.
        self._own_store = _store(port, _TIMEOUT, is_master=True, master_listen_fd=descriptor)
        self._rows: deque[int] = deque(maxlen=config.interval)
        self.balancer: Balancer | None = None
        self.step = 0

    def join(self, generation: int, rank: int, ranks: int, port: int) -> int:
        """Returns the experts that this rank received."""
        store = _store(port, _CONNECT_TIMEOUT)  # a new connection, since the last one may have been cut
        store.set_timeout(_TIMEOUT)
        # torch names a group by this count, and a start that failed leaves it raised on this rank alone.
        dist.distributed_c10d._world.group_count = 0  # noqa: SLF001
        dist.init_process_group("gloo", None, _TIMEOUT, ranks, rank, dist.PrefixStore(str(generation), store))
        before = 0
        if self.balancer is None:
            config, cpu = self._config.for_ranks(ranks), torch.device("cpu")
            workload = TextWorkload(config, rank, cpu) if config.model else ToyWorkload(config, rank, cpu, self._seed)
            self.balancer = attach(workload.model, timeout=_TIMEOUT.seconds, groups=workload.groups, **self._options)
            self._workload = workload
        else:
            before = self.balancer.status()["experts_moved"]
            if self.balancer.health.paused:
                self.balancer.resume()
            self.balancer.regroup(None)
        furthest = torch.tensor(self.step)
        dist.all_reduce(furthest, dist.ReduceOp.MAX)
        self.step = int(furthest)
        return int(self.balancer.status()["experts_moved"] - before)

    def _passes(self, batches: list[int]) -> Iterator[None]:
        """What a pass has shown is sent at once, since this rank may be the next to die."""
        workload = self._workload
        if isinstance(workload, ToyWorkload):
            for step in range(self.step, workload.expected_steps):
                error = workload.error
                workload.forward(step)
                if workload.error > error:
                    self._send("error", workload.error)
                yield
            return
        steps_left = self._config.steps and self._config.steps - self.step
        for _ in islice(workload.passes_for(batches), steps_left):
            while workload.answered:
                batch = workload.answered.pop()
                self._send("answered", {"batch": batch, "texts": workload.texts(batch)})
            yield

    def serve(self, place: dict[str, int], batches: list[int], step: int, afresh: bool, orders: _Orders) -> bool:
        """Until the last step, which returns true, or the next order. A batch that was cut short starts again."""
        self.step = max(self.step, step)
        if afresh:
            self._unload()
        moved: int | None = self.join(**place)
        workload, balancer = self._workload, self.balancer
        assert balancer is not None
        layers = moe_layers(workload.model).values()
        for _ in self._passes(batches):
            self.step += 1
            self._rows.append(sum(layer.rows_computed for layer in layers))
            if moved is not None:
                self._send("serving", {"generation": place["generation"], "moved": moved})
                moved = None
            balancer.step()
            if place["rank"] == 0:
                plans, steps = balancer.status()["plans_committed"], max(workload.expected_steps, self.step)
                self._send("progress", {"step": self.step, "steps": steps, "plans_committed": plans})
            if orders.pending:
                return False
        return True

    def _unload(self) -> None:
        balancer, self.balancer = self.balancer, None
        if balancer:
            if balancer.health.paused:
                balancer.resume()
            balancer.close()
            del self._workload

    def leave(self) -> None:
        """Hang up, so that the ranks which wait for this one in a pass notice too."""
        # After a regroup that failed nothing moves, and a resume would write the old group's tables.
        if self.balancer and self.balancer.health.may_serve and not self.balancer.health.paused:
            with suppress(RuntimeError, EplbError):  # the regroup pauses it too, and raises if it still cannot
                self.balancer.pause(weights_change=False)
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()

    def result(self) -> dict[str, Any]:
        return {**self.balancer.status(), "steps": self.step, "rows": sum(self._rows)} if self.balancer else {}


def _store(port: int, timeout: timedelta, **hosting: Any) -> Any:
    return dist.TCPStore("127.0.0.1", port, timeout=timeout, wait_for_workers=False, use_libuv=False, **hosting)


def _warm_up(config: RunConfig) -> None:
    """Before a replacement says that it is ready, so that the others do not wait while libraries load."""
    if config.model:
        from eplb.integrations.transformers import empty_model

        empty_model(config.model)
    if config.dispatch == "split":
        from eplb.planner import share_out

        share_out(np.zeros((1, BUILT_IN_EXPERTS), np.int64), start_layout(BUILT_IN_EXPERTS, 2), 0, 0)
    gc.freeze()  # keeps the collection in `leave` short


@torch.inference_mode()
def serve_elastically(
    config: dict[str, Any],
    scheduler: str | None,
    key: str | None,
    descriptor: int,
    seed: int,
    orders: "queue.SimpleQueue[str]",
    send: Callable[[str, Any], None],
) -> dict[str, Any]:
    torch.set_num_threads(1)
    run = RunConfig(**config)
    options = {"scheduler": scheduler, "auth_key": key, "job": run.job, "interval": run.interval}
    rank = _ElasticRank(run, options, descriptor, seed, send)
    _warm_up(run)
    parent, began = _Orders(orders, scheduler), None
    while order := parent.next_place(lambda: send("ready", None)):
        began = began or time.perf_counter()
        try:
            if rank.serve(**order, orders=parent):
                break
        except (RuntimeError, OSError, EplbError) as error:
            if rank.balancer is None and isinstance(error, InvalidArgumentError | FormatError):
                raise  # about the model or the prompts, which no other group would mend
            send("stalled", {"generation": order["place"]["generation"], "reason": str(error)})
        rank.leave()
    result = rank.result()
    if rank.balancer and not rank.balancer.health.paused:
        rank.balancer.close()
    return result and result | {"seconds": time.perf_counter() - (began or 0)}
