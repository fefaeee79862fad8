"""One CUDA device serves both ranks here: they are threads, and their only traffic is the vote."""

import runpy
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from thread_ranks import on_ranks, random_layout, wait_until
from torch import nn

from eplb.worker import DynamicDispatcher, ExpertLoadCollector, TaskPayload, TaskType, attach

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


class Lookup(nn.Module):
    """Expert e's weights all equal e, so a slot's contents say which expert it holds."""

    def __init__(self, rank, values=1024):
        super().__init__()
        experts = torch.arange(8.0)[:, None].expand(8, values)
        self.dispatcher = DynamicDispatcher.shard({"w": experts}, rank=rank, ranks=2, mode="ag", device="cuda")
        self.expert_load_collector = ExpertLoadCollector(8, "cuda")
        self.slots, self.rank = self.dispatcher.weights["w"], rank

    def forward(self, ids):
        self.expert_load_collector.collect(ids)
        slots = self.dispatcher.route(ids)
        return self.slots[:, -1][slots % 5] * (slots // 5 == self.rank)


def stage(balancer, seed):
    data = {"layout": random_layout((1, 2, 5), 8, seed), "base_version": balancer.status()["version"]}
    balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data=data))
    wait_until(lambda: balancer._migration._commit is not None)


def test_a_captured_graph_follows_a_commit_with_no_new_memory():
    together, capturing = threading.Barrier(2, timeout=60), threading.Lock()

    def body(group):
        model, ids, graph = Lookup(group.rank()), torch.arange(8, device="cuda").view(4, 2), torch.cuda.CUDAGraph()
        with attach(model, group=group, interval=1000, vote_every=1) as balancer:
            with balancer.paused(weights_change=False):
                model(ids)
                together.wait()
                with capturing, torch.cuda.graph(graph):
                    output = model(ids)
                together.wait()
            together.wait()
            allocated = torch.cuda.memory_allocated()
            stage(balancer, 1)
            together.wait()
            while not balancer.status()["plans_committed"]:
                graph.replay()
                balancer.step()
            graph.replay()
            together.wait()
            assert torch.cuda.memory_allocated() <= allocated
            together.wait()
            assert model.expert_load_collector.state.counts.tolist() == [1] * 8
            return output.cpu().numpy()

    assert np.array_equal(sum(on_ranks(2, body)).ravel(), np.arange(8))


def test_the_triton_kernels_give_the_integers_of_plain_torch():
    pytest.importorskip("triton")
    runpy.run_path(str(Path(__file__).with_name("in_triton.py")))["compare"](torch.device("cuda", 0), 12)


def test_experts_are_staged_while_the_compute_stream_is_busy():
    def body(group):
        model = Lookup(group.rank(), values=2**22)
        with torch.cuda.stream(torch.cuda.Stream()), attach(model, group=group, checksum=True) as balancer:
            torch.cuda._sleep(2 * 10**10)
            compute_done = torch.cuda.current_stream().record_event()
            stage(balancer, 1)
            assert not compute_done.query()
            while not balancer.status()["plans_committed"]:
                balancer.step()
            assert model.slots[:, -1].tolist() == model.dispatcher.layout[group.rank()].tolist()

    on_ranks(2, body)
