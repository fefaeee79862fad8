"""Ranks as threads, on real gloo groups: a process would spend seconds importing torch."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from eplb.serving.rank._toy import Experts
from eplb.worker import DynamicDispatcher, ExpertParallelLayer, TaskPayload, TaskType, attach

HIDDEN = 8


def make_group(store, rank, ranks):
    group, gloo = dist.ProcessGroup(store, rank, ranks), dist.ProcessGroup.BackendType.GLOO
    backend = dist.ProcessGroupGloo(dist.PrefixStore("ep", store), rank, ranks, timedelta(seconds=60))
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, backend)
    return group


def on_ranks(ranks, body):
    """Run `body(group)` on each rank; returns the results by rank, or raises the first rank's error."""
    store, failures = dist.HashStore(), []

    def run(rank):
        try:
            return body(make_group(store, rank, ranks))
        except BaseException as error:
            failures.append(error)

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(run, range(ranks)))
    if failures:
        raise failures[0]
    return results


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.001)


def random_layout(shape, experts, seed):
    rng = np.random.default_rng(seed)
    layers, ranks, slots = shape
    layout = np.empty(shape, np.int64)
    for layer in range(layers):
        for rank, share in enumerate(np.array_split(rng.permutation(experts), ranks)):
            others = rng.permutation(np.setdiff1d(np.arange(experts), share))
            layout[layer, rank] = rng.permutation([*share, *others[: slots - len(share)]])
    return layout


def same_sets(layout, other):
    return np.array_equal(np.sort(layout), np.sort(other))


class Engine(nn.Module):
    """One rank of a small model. Every forward pass is compared with the unsharded experts."""

    def __init__(self, group, experts=8, layers=3, spare_slots=1, mode="a2a", dispatch="split", seed=0):
        super().__init__()
        self.group, self.rank, self.num_experts = group, group.rank(), experts
        weights = torch.Generator().manual_seed(seed)
        self.whole = [Experts.random(experts, HIDDEN, 4, weights) for _ in range(layers)]
        self.layers = nn.ModuleList()
        for whole in self.whole:
            dispatcher = DynamicDispatcher.shard(
                dict(whole.named_parameters()), rank=self.rank, ranks=group.size(), spare_slots=spare_slots, mode=mode
            )
            kernel = Experts(**dispatcher.weights)
            self.layers.append(ExpertParallelLayer(kernel, dispatcher, group=group, dispatch=dispatch))
        self.inputs = torch.Generator().manual_seed(100 + self.rank)
        self.uploads = queue.Queue()

    def attach(self, **options):
        self.balancer = attach(self, group=self.group, **{"vote_every": 2, "timeout": 60, **options})
        self.balancer.daemon.upload_queue = self.uploads
        return self.balancer

    @property
    def layout(self):
        return np.stack([layer.dispatcher.layout for layer in self.layers])

    def forward(self, tokens=12, valid=None, generator=None, check=True):
        generator = generator or self.inputs
        hidden = torch.randn(tokens, HIDDEN, generator=generator)
        weights, ids = torch.rand(tokens, self.num_experts, generator=generator).topk(2)
        for layer, whole in zip(self.layers, self.whole, strict=True):
            served, expected = layer(hidden, ids, weights, valid), whole(hidden, ids, weights)
            if check:
                torch.testing.assert_close(served, expected if valid is None else expected * valid[:, None])
        return ids

    def send(self, layout, base_version=None, **data):
        version = self.balancer.status()["version"] if base_version is None else base_version
        self.balancer.inbox.put(
            TaskPayload(TaskType.UPDATE_LAYOUT, data={"layout": layout, "base_version": version, **data})
        )

    def plan(self, seed):
        return random_layout(self.layout.shape, self.num_experts, seed)

    def serve(self, steps, **options):
        for _ in range(steps):
            self(**options)
            self.balancer.step()

    def serve_until(self, plans, **options):
        """Returns the layout's id after each step."""
        history = []
        while self.balancer.status()["plans_committed"] < plans:
            assert len(history) < 1500, self.balancer.status()
            self.serve(1, **options)
            history.append(self.balancer.status()["layout_id"])
        return history

    def wait_staged(self):
        wait_until(lambda: self.balancer._migration._commit is not None)

    def meet(self):
        self.group.barrier().wait()
