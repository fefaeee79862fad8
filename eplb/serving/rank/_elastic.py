"""One rank of `eplb run --elastic`. It serves in one group after another, as its parent forms them."""

import gc
import json
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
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
from eplb.worker import Balancer, attach, start_layout
from eplb.worker.native import moe_layers

# The longest wait for a rank that died while the others were forming a group with it.
_TIMEOUT = timedelta(seconds=60)


class _ElasticRank:
    def __init__(
        self, config: RunConfig, options: dict[str, Any], descriptor: int, seed: int, send: Callable[[str, Any], None]
    ) -> None:
        self._config, self._options, self._descriptor, self._seed, self._send = config, options, descriptor, seed, send
        self._store: Any = None
        self._rows: deque[int] = deque(maxlen=config.interval)
        self.balancer: Balancer | None = None
        self.step = 0

    def join(self, generation: int, rank: int, ranks: int, port: int) -> int:
        """Returns the experts that this rank received."""
        if self._store is None or self._store.port != port:
            hosting: dict[str, Any] = {"is_master": True, "master_listen_fd": self._descriptor} if rank == 0 else {}
            self._store = dist.TCPStore(
                "127.0.0.1", port, timeout=_TIMEOUT, wait_for_workers=False, use_libuv=False, **hosting
            )
        dist.init_process_group("gloo", None, _TIMEOUT, ranks, rank, dist.PrefixStore(str(generation), self._store))
        before = 0
        if self.balancer is None:
            config, cpu = self._config.for_ranks(ranks), torch.device("cpu")
            workload = TextWorkload(config, rank, cpu) if config.model else ToyWorkload(config, rank, cpu, self._seed)
            self.balancer = attach(workload.model, timeout=_TIMEOUT.seconds, groups=workload.groups, **self._options)
            self._workload = workload
        else:
            before = self.balancer.status()["experts_moved"]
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

    def serve(self, place: dict[str, int], batches: list[int], orders: "queue.SimpleQueue[str]") -> bool:
        """Until the last step, which returns true, or the next order. A batch that was cut short starts again."""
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
            if not orders.empty():
                return False
        return True

    def leave(self) -> None:
        """Hang up, so that the ranks which wait for this one in a pass notice too."""
        if self.balancer and not self.balancer.health.paused:
            self.balancer.pause(weights_change=False)
        if dist.is_initialized():
            dist.destroy_process_group()
        gc.collect()

    def result(self) -> dict[str, Any]:
        return {**self.balancer.status(), "steps": self.step, "rows": sum(self._rows)} if self.balancer else {}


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
    send("ready", None)
    began = None
    while "stop" not in (order := json.loads(orders.get())):
        if not orders.empty():
            continue
        began = began or time.perf_counter()
        try:
            if rank.serve(**order, orders=orders):
                break
        except (RuntimeError, EplbError) as error:
            if rank.balancer is None and isinstance(error, InvalidArgumentError | FormatError):
                raise  # about the model or the prompts, which no other group would mend
            send("stalled", {"generation": order["place"]["generation"], "reason": str(error)})
        rank.leave()
    result = rank.result()
    if rank.balancer and not rank.balancer.health.paused:
        rank.balancer.close()
    return result and result | {"seconds": time.perf_counter() - (began or 0)}
