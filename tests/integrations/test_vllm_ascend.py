"""Both forms of the plug-in against vllm-ascend's own balancer classes."""

import json
import logging
import pickle
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ascend_wheel import importing_ascend
from engine_wheels import wheel
from like_torchrun import run_two_ranks
from thread_ranks import random_layout

from eplb import EplbError, balance
from eplb.integrations.vllm_ascend import on_worker
from eplb.integrations.vllm_ascend._adapter import AscendEngine

pytestmark = [pytest.mark.engines, pytest.mark.timeout(500)]


def serve(*args, **variables):
    wheel("vllm_ascend")  # downloaded once, not by each rank
    printed = run_two_ranks(Path(__file__).with_name("ascend_rank.py"), *args, **variables)
    first, second = (json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    assert first["balance_at_first"] == second["balance_at_first"] < 0.8
    return first


@pytest.mark.parametrize("policy_type", ["2", "3"])
def test_its_own_mover_carries_out_our_plans_and_every_answer_is_right(policy_type):
    seen = serve("1", "w8a8", policy_type)
    assert (seen["policy"], seen["their_planner_runs"]) == ("AscendPolicy", True)


@pytest.mark.parametrize(("weights", "policy_type", "source"), [("w8a8", "2", "host"), ("plain", "3", "peer")])
def test_the_runtime_balances_through_reloads_and_sleeps_and_every_answer_is_right(weights, policy_type, source):
    seen = serve("runtime", weights, policy_type, EPLB_INTERVAL="8", EPLB_SOURCE=source)
    assert not seen["their_planner_runs"] and seen["wake_cost"] == 2
    assert (seen["syncs"], seen["on_ai_cpu"]) == (0, 0) and seen["launches"] <= 4


@pytest.fixture(scope="module")
def ascend():
    with importing_ascend():
        yield lambda name: import_module(f"vllm_ascend.eplb.core.{name}")


def expert_maps(layout, experts):
    maps = np.full((*layout.shape[:2], experts), -1)
    np.put_along_axis(maps, layout, np.arange(layout.shape[2]), axis=2)
    return torch.from_numpy(maps)


def engine_of(layout, experts, rank, tp_size):
    layers = [SimpleNamespace(log2phy=torch.zeros(experts, dtype=torch.int32)) for _ in layout]
    adaptor = SimpleNamespace(moe_layers=layers, param_dict={}, num_local_experts=layout.shape[2], ep_rank=rank)
    adaptor.get_global_expert_map = lambda: expert_maps(layout, experts)
    return AscendEngine(adaptor, tp_size), layers


@pytest.mark.parametrize("tp_size", [1, 2, 8])
def test_our_routing_tables_are_the_ones_that_it_would_build(ascend, tp_size):
    start, moved = (random_layout((2, 8, 5), 16, seed) for seed in range(2))
    for rank in range(8):
        engine, layers = engine_of(start, 16, rank, tp_size)
        assert np.array_equal(engine.start_layout, start)
        engine.install(engine.prepare(moved, [0, 1]))
        for layer, maps in zip(layers, expert_maps(moved, 16), strict=True):
            assert torch.equal(layer.log2phy, ascend("eplb_utils").generate_log2phy_map(maps, rank, tp_size))


def test_a_drained_rank_gets_no_tokens():
    engine, [layer] = engine_of(np.array([[[0, 1], [1, 0], [0, 1]]]), 2, 1, 1)
    engine.install(engine.prepare(np.array([[[0, 1], [-1, -1], [1, 0]]]), [0]))
    assert layer.log2phy.tolist() == [5, 4]


def test_a_placement_with_an_expert_twice_on_a_rank_is_refused():
    with pytest.raises(EplbError, match="gives rank 1 an expert twice"):
        engine_of(np.array([[[0, 1], [2, 2]]]), 3, 0, 1)


def test_plans_pass_its_own_checks_also_in_a_spawned_child(ascend, caplog):
    factory = ascend("policy.policy_factory").PolicyFactory
    worker = SimpleNamespace(rank=0, init_device=lambda: factory.generate_policy(1))
    on_worker(worker, "1")
    with caplog.at_level(logging.INFO):
        policy = pickle.loads(pickle.dumps(worker.init_device()))
    untested, announcement = caplog.messages  # the wheel is not installed
    assert "of unknown release" in untested and announcement == "eplb is vllm-ascend's EPLB policy"
    table, load = random_layout((3, 8, 5), 32, seed=0), np.random.default_rng(0).pareto(2, (3, 32)) * 1000
    replicas = np.stack([np.bincount(layer.ravel()) for layer in table])
    by_slot = np.take_along_axis(load / replicas, table.reshape(3, -1), 1).reshape(table.shape).astype(int)
    changed, _, planned = policy.rebalance_experts(torch.from_numpy(table), torch.from_numpy(by_slot))
    checked = planned.clone()
    ascend("eplb_worker").EplbWorker.check_expert_placement(None, torch.from_numpy(table), checked)
    assert changed and torch.equal(checked, planned)
    assert balance(load, planned.numpy()) > balance(load, table) + 0.1
    assert policy.rebalance_experts(planned, torch.zeros_like(planned))[0] == 0


def test_the_planner_says_so_when_the_engines_balancer_is_off(ascend, caplog):
    worker = SimpleNamespace(rank=0, init_device=lambda: None)
    on_worker(worker, "1")
    with caplog.at_level(logging.INFO):
        worker.init_device()
    [message] = caplog.messages
    assert "does nothing without vllm-ascend's own balancer" in message


@pytest.mark.parametrize(
    ("runner", "cause"),
    [
        ({"dynamic_eplb": False}, "vllm-ascend's routing tables off"),
        ({"expert_map_record_path": "map.json"}, "cannot run with expert_map_record_path"),
        ({"mix_placement": True}, "cannot run with mix_placement"),
        ({}, "does not fit this vllm-ascend"),
    ],
)
def test_the_runtime_refuses_what_it_cannot_do_before_weights_load(ascend, runner, cause):
    everything = SimpleNamespace(dynamic_eplb=True, expert_map_record_path=None, mix_placement=False)
    vars(everything).update(runner, lora_config=None, ascend_config=everything, eplb_config=everything)
    worker = SimpleNamespace(init_device=lambda: None, model_runner=everything, vllm_config=everything)
    on_worker(worker, "runtime")
    with pytest.raises(EplbError, match=cause):
        worker.init_device()
