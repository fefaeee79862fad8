"""A model that is integrated the way MindIE-SD describes."""

import socket
import subprocess
import sys

import pytest
import torch
from mindie_model import serve
from thread_ranks import on_ranks

from eplb.integrations.mindiesd import (
    DynamicDispatcher,
    ExpertLoadCollector,
    _pool,
    construct_expert_info_transfer_pool,
)
from eplb.scheduler import start_scheduler
from eplb.worker import attach


def test_the_collector_gives_prefix_sums_and_clears():
    collector = ExpertLoadCollector(3, lb_interval=5)
    collector.collect_expert_load(torch.tensor([0, 0, 0, 1, 1, 2], dtype=torch.int32))
    assert collector.get_expert_load().tolist() == [3, 5, 6]
    assert collector.get_expert_load().tolist() == [0, 0, 0]


def test_before_the_pool_a_dispatcher_has_its_block_and_no_update():
    dispatcher = DynamicDispatcher(4, torch.zeros(4, 2, 3), torch.zeros(4, 3, 2), ep_rank=1, ep_size=2)
    assert dispatcher.get_device_indices(torch.arange(4)).tolist() == [0, 0, 1, 1]
    assert dispatcher.get_local_expert_indices(torch.arange(4)).tolist() == [-1, -1, 0, 1]
    assert (dispatcher.local_expert_list, dispatcher.local_expert_num) == ([2, 3], 2)
    assert dispatcher.check_consistency() is False
    assert dispatcher.get_expert_trans_tensor() is None


@pytest.mark.parametrize(
    ("mode", "redundant", "routing"),
    [("A2A", 1, "maps"), ("ag", 1, "maps"), ("AG", 1, "matrix"), ("EX", 0, "matrix")],
)
def test_answers_stay_right_over_several_updates(mode, redundant, routing):
    with start_scheduler(
        world_size=3, expert_num=12, block_num=2, max_move=5, mode=mode, redundant=redundant
    ) as daemon:
        results = on_ranks(3, lambda group: serve(daemon.address, daemon.auth_key, mode, routing, group=group))
    assert results == [{"updates": results[0]["updates"], "slots": 4 + redundant}] * 3
    assert results[0]["updates"] >= 3


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.expert_load_collector = ExpertLoadCollector(4, 1000)
        self.dispatcher = DynamicDispatcher(4, torch.ones(4, 2), torch.ones(4, 2), ep_rank=0, ep_size=1)

    def forward(self, ids):
        self.expert_load_collector.collect_expert_load(ids)
        if self.dispatcher.check_consistency():
            self.dispatcher.update_module_weight_and_map()
        return self.dispatcher.get_local_expert_indices(ids)


@pytest.fixture
def pooled(monkeypatch):
    """Twelve layers on one rank, without a scheduler, and their balancer."""
    balancers, model = [], torch.nn.Sequential(*(Block() for _ in range(12)))
    monkeypatch.setattr(_pool, "_scheduler_settings", lambda *_: {"mode": "AG"})
    monkeypatch.setattr(_pool, "attach", lambda engine, *_, **__: balancers.append(attach(engine)) or balancers[0])
    construct_expert_info_transfer_pool(module=model, rank_in_group=0, device="cpu", ip="", port=0, collects_slots=True)
    with balancers[0] as balancer:
        yield model, balancer


def test_padding_among_collected_slots_is_not_counted(pooled):
    block = pooled[0][0]
    block.dispatcher.publish()
    block.expert_load_collector.collect_expert_load(torch.tensor([0, 3, -1, 4, 1000]))
    assert block.expert_load_collector.get_expert_load().tolist() == [1, 1, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False])
def test_a_compiled_model_steps_once_a_pass_and_stays_within_the_recompile_limit(pooled, whole):
    model, balancer = pooled
    torch.compiler.reset()
    for part in [model] if whole else model:
        part.compile(backend="eager")
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for _ in range(12):
            assert model(torch.arange(4)).tolist() == [0, 1, 2, 3]
    assert balancer.status()["steps"] == 12


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "routing"), [("A2A", "maps"), ("AG", "maps"), ("EX", "matrix")])
def test_rank_processes_run_against_run_scheduler(mode, routing):
    from eplb.serving._processes import RankProcesses

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    program = (
        "from argparse import Namespace; from eplb.integrations.mindiesd import run_scheduler\n"
        f"run_scheduler(Namespace(world_size=2, host='localhost', port={port}, expert_num=12, block_num=2, max_move=5,"
        f" redundant=0, mode={mode!r}, auth_key='key'))"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as daemon, RankProcesses(2, "cpu") as ranks:
        try:
            arguments = {"address": f"localhost:{port}", "key": "key", "mode": mode, "routing": routing}
            results = ranks.run("mindie_model:serve", arguments, print)
        finally:
            daemon.terminate()
    assert results[0] == results[1]
    assert results[0]["updates"] >= 3
