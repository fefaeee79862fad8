"""Our plug-ins and files against the engines' own modules, on the CPU."""

import json
import shlex
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from engine_wheels import importing
from load_files import save_npz, skewed_load

import eplb
from eplb.core._layout import arrivals
from eplb.formats._placement import read_placement

pytestmark = [pytest.mark.engines, pytest.mark.timeout(900)]

LOAD = skewed_load(steps=8, layers=3, experts=64, dense_layers=1)
RANKS, SLOTS = 8, 9


def layout_of(rows):
    return np.asarray(rows).reshape(-1, RANKS, SLOTS)


@pytest.fixture
def planned(cli, tmp_path):
    """Run `eplb plan`; returns the file, and the words that it says to give to the engine."""

    def planned(name, format, *more):
        load = save_npz(tmp_path / "load.npz", LOAD)
        shape = "--ranks", RANKS, "--spare-slots", 1
        _, out, _ = cli("plan", load, *shape, "--format", format, *more, "-o", tmp_path / name, "--json")
        return tmp_path / name, shlex.split(json.loads(out)["usage"])

    return planned


@pytest.fixture
def vllm():
    config = [f"vllm.config.{name}" for name in ("parallel", "utils", "fault_tolerance")]
    balancer = [f"vllm.distributed.eplb.{name}" for name in ("policy", "eplb_state")]
    with importing("vllm", ["vllm.plugins", "vllm.envs", *config, *balancer]):
        import_module("vllm.v1.worker.worker_base").WorkerBase = type("WorkerBase", (), {})
        import_module("vllm.config").ModelConfig = import_module("vllm.config").ParallelConfig = object
        yield


def test_vllm_keeps_its_own_policy_without_the_variable(vllm, monkeypatch):
    monkeypatch.delenv("EPLB_PLUGIN", raising=False)
    import_module("vllm.plugins").load_general_plugins()
    policies = import_module("vllm.distributed.eplb.policy")
    assert policies.EPLB_POLICIES["default"] is policies.DefaultEplbPolicy


def test_vllm_loads_our_policy_and_can_use_its_result(vllm, monkeypatch):
    monkeypatch.setenv("EPLB_PLUGIN", "1")
    state = import_module("vllm.distributed.eplb.eplb_state")
    import_module("vllm.plugins").load_general_plugins()
    config = import_module("vllm.config.parallel").EPLBConfig(window_size=10, step_interval=10, num_redundant_experts=8)
    policy = state.EPLB_POLICIES[config.policy]
    assert issubclass(policy, state.AbstractEplbPolicy) and policy is not state.DefaultEplbPolicy

    weight = torch.tensor(LOAD.sum(0)[1:])
    live = torch.tensor([state.EplbState.build_initial_global_physical_to_logical_map(64, 8)] * 3)
    ours, theirs = (each.rebalance_experts(weight, 72, 1, 1, RANKS, live) for each in (policy, state.DefaultEplbPolicy))
    assert (ours.dtype, ours.shape, ours.device) == (theirs.dtype, theirs.shape, theirs.device)
    assert (state.compute_logical_maps(ours, 64)[1] > 0).all()
    assert eplb.balance(weight, layout_of(ours)) > 0.9
    assert arrivals(layout_of(live), layout_of(ours)).sum() < arrivals(layout_of(live), layout_of(theirs)).sum() / 2


@pytest.fixture
def sglang():
    """SGLang's `expert_location` module, configured as for a launch on RANKS ranks."""
    balancer = [f"sglang.srt.eplb.{name}" for name in ("expert_location", "expert_distribution", "eplb_algorithms")]
    with importing("sglang", ["sglang.srt.plugins", "sglang.srt.environ", *balancer], mocked=["einops"]):
        context = import_module("sglang.srt.runtime_context")
        context.get_device().device = "cpu"
        context.get_resources().expert_location_metadata = None
        context.get_parallel().configure_mock(ep_size=RANKS, nnodes=1, elastic_ep_initial_size=None)
        context.get_exec().moe.configure_mock(
            ep_num_redundant_experts=8,
            eplb_algorithm="auto",
            ep_dispatch_algorithm="static",
            init_expert_location="trivial",
            moe_a2a_backend="deepep",
        )
        location = import_module("sglang.srt.eplb.expert_location")
        shape = location.ModelConfigForExpertLocation(num_layers=4, num_logical_experts=64, num_groups=None)
        location.ModelConfigForExpertLocation.from_model_config = lambda _: shape
        with mock.patch("torch.distributed.get_rank", return_value=0):
            yield location


def test_sglang_hooks_in_our_algorithm_and_rebalances_from_its_live_layout(sglang, monkeypatch):
    monkeypatch.setenv("EPLB_PLUGIN", "1")
    live = sglang.compute_initial_expert_location_metadata(None, moe_ep_rank=0)
    sglang.set_global_expert_location_metadata(live)
    ring = torch.tensor(np.pad(LOAD, [(0, 4), (0, 0), (0, 0)]), dtype=torch.int32)
    theirs = sglang.ExpertLocationMetadata.init_by_eplb(None, ring)
    import_module("sglang.srt.plugins").load_plugins()
    ours = sglang.ExpertLocationMetadata.init_by_eplb(None, ring)

    before, after, their_after = (layout_of(each.physical_to_logical_map.clone()) for each in (live, ours, theirs))
    assert eplb.balance(LOAD, after) > 0.9
    assert arrivals(before, after).sum() < arrivals(before, their_after).sum() / 2
    live.update(ours, [1, 2, 3])
    routed_to = live.physical_to_logical_map.gather(1, live.logical_to_rank_dispatch_physical_map)
    assert (routed_to == torch.arange(64)).all()


@pytest.mark.parametrize("name", ["plan.json", "plan.pt"])
def test_sglang_loads_our_file_with_the_flags_that_we_print(sglang, planned, name):
    path, (_, location, _, redundant) = planned(name, "sglang")
    sglang.get_exec().moe.configure_mock(init_expert_location=location, ep_num_redundant_experts=int(redundant))
    metadata = sglang.compute_initial_expert_location_metadata(None, moe_ep_rank=0)
    assert (metadata.num_layers, metadata.num_local_physical_experts) == (4, SLOTS)
    assert (layout_of(metadata.physical_to_logical_map)[1:] == read_placement(path, RANKS).layout).all()


def test_we_read_a_wrapped_ring_as_sglang_dumps_it(sglang, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR", str(tmp_path))
    recorder = import_module("sglang.srt.eplb.expert_distribution")
    ring = recorder._Buffer.init_new(item_shape=LOAD.shape[1:], buffer_size=12, dtype=torch.int32, device="cpu")
    for _ in range(2):
        ring.reset()
        for step in LOAD:
            ring.append(torch.tensor(step))
    recorder._dump_to_file("expert_distribution_recorder_1.0.pt", {"rank": 0, "logical_count": ring.get_all()})
    assert eplb.formats.read_load(tmp_path).tolist() == LOAD.tolist()


def test_vllm_ascend_loads_our_file_with_the_config_that_we_print(planned, monkeypatch):
    path, (_, config) = planned("map.json", "vllm-ascend", "--ascend-release", "0.23")
    config = SimpleNamespace(dynamic_eplb=False, **json.loads(config)["eplb_config"])
    monkeypatch.setattr(torch.Tensor, "npu", lambda tensor: tensor, raising=False)
    with importing("vllm_ascend", ["vllm_ascend.eplb.core.eplb_utils"], mocked=["vllm"]):
        load_layer = import_module("vllm_ascend.eplb.core.eplb_utils").init_eplb_config
        for layer, expected in enumerate(read_placement(path).layout):
            _, _, slot_of_expert, redundant = load_layer(
                config, layer, SimpleNamespace(num_experts=64, ep_size=RANKS, ep_rank=3)
            )
            assert redundant == 8 and expected.ravel()[slot_of_expert].tolist() == list(range(64))
