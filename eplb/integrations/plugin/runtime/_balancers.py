"""The balancers of one engine process, kept in step with its passes, reloads and sleeps."""

import enum
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from eplb.integrations.plugin.runtime._own_scheduler import OwnScheduler
from eplb.integrations.plugin.runtime._settings import RuntimeSettings
from eplb.integrations.plugin.runtime._slot_engine import SlotEngine
from eplb.worker import Balancer, TaskPayload, TaskType, attach
from eplb.worker.agree import Membership
from eplb.worker.move import find_hosts, without_twins
from eplb.worker.native import agreed_wake_cost, measure_wake_cost

log = logging.getLogger("eplb.plugin")

# Ranks finish loading a large model minutes apart, and a first start compiles the planner.
_START_SECONDS = 1800.0


class _Hold(enum.IntEnum):
    NONE = 0
    STILL = 1  # the balancers keep off the device
    AT_HOME = 2  # and the slots are in the order that the engine loaded them in, so it may load again


@dataclass
class _Balanced:
    engine: SlotEngine
    balancer: Balancer
    away: np.ndarray | None = None  # the layout to return to after a reload


def _own_wake_cost(device: torch.device) -> int:
    try:
        return measure_wake_cost(device)
    except RuntimeError as error:  # as when memory is short; it only tunes plans, so the engine must still start
        log.warning("the cost of waking a replica could not be timed on %s, and counts as 0: %s", device, error)
        return 0


class Balancers:
    """Every rank of the engine makes one when its weights are loaded, and calls it from its forward thread.

    It starts out holding still, so that warm-up is not counted and graph capture not disturbed. A hold ends with
    `release()`, or at the latest when a pass begins. So no order of reload, sleep and wake calls can let
    a pass run on stale tables, or a move bring old weights back.
    """

    def __init__(
        self, settings: RuntimeSettings, host_address: Callable[[], str], device: torch.device, world: Any = None
    ) -> None:
        """`world` is the group of all the engine's ranks. `host_address` is asked only if they are on several hosts."""
        self._settings = settings
        self._jobs: list[_Balanced] = []
        self._hold = _Hold.STILL
        self._own: OwnScheduler | None = None
        self._scheduler, self._key = settings.scheduler, None
        everyone = Membership(world, _START_SECONDS)
        # With a container for each rank, loopback does not reach the others even on one machine.
        shares_loopback = len(set(find_hosts(everyone))) == 1

        def start() -> list[Any]:
            if everyone.rank or settings.scheduler:
                return []
            self._own = OwnScheduler(settings.embedded, "127.0.0.1" if shares_loopback else host_address())
            # A key from the environment is there on every rank, and need not cross the network.
            return [self._own.address, None if self._own.key == os.environ.get("EPLB_AUTH_KEY") else self._own.key]

        if contact := everyone.gather(everyone.together(start))[0]:
            self._scheduler, self._key = contact
        # On an accelerator, a replica that gets a few tokens costs more to read than it saves. Plans must know that.
        needed = device.type != "cpu" or settings.dispatch == "level"
        self.wake_cost = agreed_wake_cost(everyone, lambda: _own_wake_cost(device)) if needed else 0

    def add(self, engine: SlotEngine, group: Any, *, suffix: str = "", nodes: int = 1, groups: int = 1) -> None:
        """Balance `engine` over `group`. `suffix` tells the job from the engine's others, as in "-pp1-draft"."""
        job, shape = self._settings.job + suffix, engine.start_layout.shape
        engine.wake_cost = self.wake_cost
        balancer = attach(
            engine,
            self._scheduler,
            auth_key=self._key,
            job=job,
            group=group,
            nodes=nodes if shape[1] % nodes == 0 else 1,
            groups=groups if engine.num_experts % groups == 0 else 1,
            layout=self._settings.saved_layout(job, shape, draft=suffix.endswith("-draft")),
            # An engine's first copy of an expert is the one that every loader fills.
            replicas="fill",
            **self._settings.attach,
        )
        balancer.pause(weights_change=False)
        self._jobs.append(_Balanced(engine, balancer))
        if engine.rank == 0:
            log.info("eplb balances job %s: %d layers on %d ranks with %d slots each", job, *shape)

    def begin_pass(self) -> None:
        """Before each forward pass, an idle rank's too."""
        self.release()
        for job in self._jobs:
            job.engine.passes_started += 1

    def step(self, count: bool, phase: str | None) -> None:
        for job in self._jobs:
            job.balancer.step(count, phase)

    def hold_still(self) -> None:
        """Before the engine puts its device memory away, to bring the same contents back."""
        if not self._hold:
            self._pause(weights_change=False)
            self._hold = _Hold.STILL

    def hold_at_home(self) -> None:
        """Before the engine reads or writes its weights in bulk.

        Loaders assume the order in which they first filled the slots, and an update may cover only some tensors.
        So the experts go back to that order first.
        """
        if self._hold is _Hold.AT_HOME:
            return
        self.release()
        self._pause(weights_change=True)
        try:
            for job in self._jobs:
                job.away = job.engine.layout
                job.balancer.rearrange(without_twins(job.engine.start_layout, job.engine.num_experts)[0])
        except BaseException:
            self._hold = _Hold.STILL
            raise
        self._hold = _Hold.AT_HOME
        self._wait_for_device()

    def release(self) -> None:
        """End a hold, if there is one. After a reload, the experts return to their places in the background."""
        if not self._hold:
            return
        self._wait_for_device()
        for job in self._jobs:
            if job.balancer.lifecycle.paused:
                job.balancer.resume()
            if job.away is not None and not np.array_equal(job.away, job.engine.layout):
                plan = {"layout": job.away, "base_version": job.balancer.status()["version"]}
                job.balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data=plan))
            job.away = None
        self._wait_for_device()
        self._hold = _Hold.NONE

    def _pause(self, weights_change: bool) -> None:
        self._wait_for_device()
        try:
            for job in self._jobs:
                job.balancer.pause(weights_change)
        except BaseException:
            self._hold = _Hold.STILL  # so that the next pass resumes those that did pause
            raise

    def _wait_for_device(self) -> None:
        # Host sync, only around a hold: an engine may serve on one stream and reload on another.
        for device in {job.engine.device for job in self._jobs if job.engine.device.type != "cpu"}:
            torch.get_device_module(device).synchronize(device)

    def close(self) -> None:
        """At the engine's shutdown, when the other ranks may be gone already."""
        for job in self._jobs:
            if not job.balancer.lifecycle.paused:
                job.balancer.close()
        if self._own:
            self._own.close()
