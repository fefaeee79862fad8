"""What the checks share: where they run, and a small model whose experts they move."""

import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from eplb.worker import Balancer, DynamicDispatcher, ExpertLoadCollector, TaskPayload, TaskType, attach, start_layout

TIMEOUT = 20.0  # seconds that a rank waits for another


class NotRunError(Exception):
    """This machine, or this way of starting, cannot run the check."""


class CheckFailedError(Exception):
    pass


class Place(NamedTuple):
    device: torch.device
    group: Any
    device_collectives: bool  # whether `group` carries tensors on the device

    @property
    def layout(self) -> np.ndarray:
        """Four experts and a spare slot on each rank."""
        return start_layout(self.experts, self.group.size())

    @property
    def experts(self) -> int:
        return 4 * self.group.size()


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise CheckFailedError(otherwise)


class Fixture(nn.Module):
    """One MoE layer, with `weights` in the order of `place.layout`."""

    def __init__(self, place: Place, weights: Mapping[str, Any], dispatch: str = "static") -> None:
        super().__init__()
        if place.group.size() < 2:
            raise NotRunError("moving experts needs two ranks")
        self.place, rank = place, place.group.rank()
        self.dispatcher = DynamicDispatcher(
            weights, place.layout, num_experts=place.experts, rank=rank, mode="ag", dispatch=dispatch
        )
        self.expert_load_collector = ExpertLoadCollector(place.experts, place.device)

    @property
    def held(self) -> np.ndarray:
        return self.dispatcher.layout[self.place.group.rank()]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.dispatcher.route(ids, collector=self.expert_load_collector)

    def attach(self, **options: Any) -> Balancer:
        return attach(self, group=self.place.group, vote_every=1, timeout=TIMEOUT, **options)

    def propose(self, balancer: Balancer) -> int:
        """Ask each rank to take the experts of the one before it. Returns the plans committed so far."""
        status = balancer.status()
        data = {"layout": np.roll(self.dispatcher.layout, 1, axis=0)[None], "base_version": status["version"]}
        balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data=data))
        return int(status["plans_committed"])

    def serve_until_moved(self, balancer: Balancer, plans: int, forward: Callable[[], object]) -> int:
        """Returns the steps that it took."""
        steps, deadline = 0, time.monotonic() + TIMEOUT
        while (status := balancer.status())["plans_committed"] == plans:
            on_its_way = status["state"] == "running" and time.monotonic() < deadline
            expect(on_its_way, f"no commit came: {status['last_error'] or f'waited for {TIMEOUT:g} s'}")
            forward()
            balancer.step()
            steps += 1
            time.sleep(0.002)  # passes this small would starve the daemon thread
        return steps


def numbered(place: Place, values: int = 16) -> dict[str, torch.Tensor]:
    """Expert e's weights all equal e, so a slot's contents say which expert it holds."""
    held = torch.from_numpy(place.layout[place.group.rank()]).float()
    return {"weight": held[:, None].repeat(1, values).to(place.device)}
