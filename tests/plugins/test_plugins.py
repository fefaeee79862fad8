"""The plug-ins against stand-ins with the engines' interfaces. `test_engines.py` uses the engines' own modules."""

import abc
import json
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from importlib.metadata import entry_points
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from load_files import skewed_load

import eplb
from eplb.core._layout import arrivals, check_layout
from eplb.integrations import sglang, vllm

LOAD = torch.tensor(skewed_load(steps=6))
START = (torch.arange(20) % 16).repeat(3, 1)


@pytest.fixture(autouse=True)
def enabled(monkeypatch):
    monkeypatch.setenv("EPLB_PLUGIN", "1")
    monkeypatch.setenv("VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY", "")  # the plug-in sets it


class BuiltinObject:
    def rebalance_experts(self, stats, old_global_expert_indices=None):
        return "built-in"


class Stats(NamedTuple):
    global_expert_load_window: torch.Tensor
    num_replicas: int
    num_groups: int
    num_nodes: int
    num_gpus: int


def take_stats(module):
    """The interface from vLLM 0.35 on."""
    module.AbstractEplbPolicy = type("Base", (abc.ABC,), {"rebalance_experts": BuiltinObject.rebalance_experts})
    module.EPLB_POLICIES, module.EplbStats = {"default": BuiltinObject}, Stats


@pytest.fixture
def fake_vllm(monkeypatch):
    class Base(abc.ABC):
        @classmethod
        @abc.abstractmethod
        def rebalance_experts(
            cls, weight, num_replicas, num_groups, num_nodes, num_ranks, old_global_expert_indices
        ): ...

    class Builtin(Base):
        @classmethod
        def rebalance_experts(cls, *arguments):
            return "built-in"

    module = SimpleNamespace(AbstractEplbPolicy=Base, EPLB_POLICIES={"default": Builtin})
    module.WorkerBase = type("WorkerBase", (), {"load_model": lambda worker: None})
    module.EngineArgs = type("Flags", (SimpleNamespace,), {"create_engine_config": lambda flags: flags.enable_eplb})
    for name in ("distributed.eplb.policy", "v1.worker.worker_base", "engine.arg_utils"):
        monkeypatch.setitem(sys.modules, f"vllm.{name}", module)
    return module


@pytest.fixture
def fake_sglang(monkeypatch):
    def builtin(tokens_per_expert, num_physical_experts, num_local_physical_experts, num_groups, num_nodes, algorithm):
        return "built-in"

    def add_hook(target, hook, kind):
        if kind == "after":
            return
        assert (target, kind) == ("sglang.srt.eplb.eplb_algorithms.rebalance_experts", "around")
        engine.rebalance_experts = partial(hook, builtin)

    # One object plays all the modules.
    engine = SimpleNamespace(
        rebalance_experts=builtin, metadata=None, HookType=SimpleNamespace(AROUND="around", AFTER="after")
    )
    engine.HookRegistry = SimpleNamespace(register=add_hook)
    engine.get_global_expert_location_metadata = lambda: engine.metadata
    engine.ServerArgs, engine._SinglePassGatherer = SimpleNamespace(resolve_once=print), SimpleNamespace(init_new=print)
    balancer = (f"eplb.{name}" for name in ("expert_location", "eplb_algorithms", "expert_distribution"))
    for name in ("plugins.hook_registry", "server_args", *balancer):
        monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", engine)
    return engine


def through_vllm(module, load, ranks, slots, live, nodes=1, groups=1):
    vllm.register()
    policy, stats = module.EPLB_POLICIES["default"], Stats(load.sum(0), ranks * slots, groups, nodes, ranks)
    if hasattr(module, "EplbStats"):
        return policy().rebalance_experts(stats, live)
    return policy.rebalance_experts(*stats, live)


def through_sglang(engine, load, ranks, slots, live, nodes=1, groups=None, algorithm="deepseek_hierarchical"):
    if not isinstance(engine.rebalance_experts, partial):
        sglang.register()
    engine.metadata = None if live is None else SimpleNamespace(physical_to_logical_map_cpu=live)
    return engine.rebalance_experts(
        tokens_per_expert=load.int(),
        num_physical_experts=ranks * slots,
        num_local_physical_experts=slots,
        num_groups=groups,
        num_nodes=nodes,
        algorithm=SimpleNamespace(name=algorithm),
    )


@pytest.fixture(params=["vllm", "vllm-0.33", "sglang"])
def rebalance(request, fake_vllm, fake_sglang):
    """Call one engine's policy and return its layout, checked."""
    if request.param == "vllm":
        take_stats(fake_vllm)

    def rebalance(load, live, ranks=4, slots=5, **topology):
        if request.param != "sglang":
            result = through_vllm(fake_vllm, load, ranks, slots, live, **topology)
        else:
            result = through_sglang(fake_sglang, load, ranks, slots, live, **topology)[0]
        assert result.dtype == torch.int64 and result.shape == (load.shape[1], ranks * slots)
        return check_layout(result.numpy().reshape(-1, ranks, slots), load.shape[-1])

    return rebalance


def test_plugins_are_registered_and_inert_without_the_variable():
    groups = ("vllm.general_plugins", "sglang.srt.plugins")
    assert [entry_points(group=group)["eplb"].load() for group in groups] == [vllm.register, sglang.register]
    code = (
        "import sys; from eplb.integrations import sglang, vllm; vllm.register(); sglang.register();"
        "assert not {'torch', 'numba', 'vllm', 'sglang'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"EPLB_PLUGIN": "0"})


def test_plan_improves_the_live_layout_with_few_moves_and_then_settles(rebalance):
    start = START.numpy().reshape(3, 4, 5)
    layout = rebalance(LOAD, START)
    assert eplb.balance(LOAD, layout) > max(0.9, eplb.balance(LOAD, start))
    assert (layout != start).sum() == arrivals(start, layout).sum() < layout.size / 2
    for _ in range(3):
        previous, layout = layout, rebalance(LOAD, torch.tensor(layout).flatten(1))
    assert (layout == previous).all()


def test_zero_load_keeps_the_live_layout_or_makes_a_valid_one(rebalance):
    assert rebalance(LOAD * 0, START).reshape(3, -1).tolist() == START.tolist()
    assert rebalance(LOAD * 0, None).shape == (3, 4, 5)


def test_earlier_calls_leave_no_trace(rebalance):
    first = rebalance(LOAD, START)
    rebalance(LOAD.flip(-1), START)
    assert (rebalance(LOAD, START) == first).all()


@pytest.mark.parametrize(
    ("live", "ranks"),
    [
        (START.masked_fill(START % 5 == 0, -1), 4),
        (torch.full_like(START, -1), 4),
        (torch.zeros_like(START), 4),
        (START, 6),
        (torch.cat([START.flip(1), START], 1)[:, 5:35], 4),
        (START[:1], 4),
    ],
    ids=["empty slots", "all empty", "repeats", "scaled up", "scaled down", "another model's"],
)
def test_any_live_layout_gives_a_valid_plan(rebalance, live, ranks):
    assert eplb.balance(LOAD, rebalance(LOAD, live, ranks)) > 0.85


@pytest.mark.parametrize(("nodes", "groups"), [(2, 4), (3, 4), (2, 3), (2, 0)])
def test_any_nodes_and_groups_give_a_valid_plan(rebalance, nodes, groups):
    assert eplb.balance(LOAD, rebalance(LOAD, START, nodes=nodes, groups=groups)) > 0.7


def test_variable_limits_the_moves(rebalance, monkeypatch):
    monkeypatch.setenv("EPLB_PLUGIN_MAX_MOVES", "2")
    assert 0 < (rebalance(LOAD, START).reshape(3, -1) != START.numpy()).sum() <= 2


def test_bad_variable_is_refused_at_start_up(fake_vllm, monkeypatch):
    monkeypatch.setenv("EPLB_PLUGIN_MIN_GAIN", "lots")
    with pytest.raises(eplb.EplbError, match="EPLB_PLUGIN_MIN_GAIN is 'lots'"):
        vllm.register()


def test_another_process_makes_the_same_plan(fake_vllm):
    code = (
        "import torch; from eplb.integrations.vllm._policy import VLLM, Policy;"
        f"load, live = torch.tensor({LOAD.sum(0).tolist()}), torch.tensor({START.tolist()});"
        "print(Policy(VLLM, 'a policy').plan(load, 4, 5, 1, 1, live).ravel().tolist())"
    )
    other = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert json.loads(other.stdout) == through_vllm(fake_vllm, LOAD, 4, 5, START).ravel().tolist()


def test_vllms_policy_object_can_be_sent_to_its_planning_process(fake_vllm, monkeypatch):
    take_stats(fake_vllm)
    monkeypatch.setattr(sys.modules["builtins"], "BuiltinObject", BuiltinObject, raising=False)
    monkeypatch.setattr(BuiltinObject, "__module__", "builtins")  # pickle cannot import a test's module
    here = through_vllm(fake_vllm, LOAD, 4, 5, START)
    sent = pickle.loads(pickle.dumps(fake_vllm.EPLB_POLICIES["default"]()))
    assert isinstance(sent, fake_vllm.AbstractEplbPolicy)
    assert torch.equal(sent.rebalance_experts(Stats(LOAD.sum(0), 20, 1, 1, 4), START), here)
    assert through_vllm(fake_vllm, LOAD, 2, 17, None) == "built-in"


@pytest.mark.parametrize("form", ["1", "runtime"])
def test_vllms_flag_is_switched_on_only_with_expert_parallelism(fake_vllm, form, monkeypatch, caplog):
    def switched_on(**flags):
        sizes = {f"{kind}_parallel_size": 1 for kind in ("tensor", "data", "prefill_context")}
        return fake_vllm.EngineArgs(**sizes | flags, enable_eplb=False).create_engine_config()

    monkeypatch.setenv("EPLB_PLUGIN", form)
    monkeypatch.setattr(vllm, "log_through", print)
    caplog.set_level("INFO")
    vllm.register()
    assert switched_on(enable_expert_parallel=True, data_parallel_size=2)
    assert caplog.text.count("eplb switched on --enable-eplb") == 1
    for flags in ({"enable_expert_parallel": True}, {"enable_expert_parallel": False, "tensor_parallel_size": 2}):
        with nullcontext() if form == "1" else pytest.raises(eplb.EplbError, match="Add --enable-expert-parallel"):
            assert not switched_on(**flags)


def test_sglang_gets_tables_that_agree_and_its_dense_layers_stay(fake_sglang):
    ring = torch.nn.functional.pad(LOAD, (0, 0, 1, 0, 0, 10))
    expert_of_slot, slots_of_expert, replicas = through_sglang(fake_sglang, ring, 4, 5, START[[0, 0, 0, 0]])
    assert expert_of_slot[0].tolist() == START[0].tolist()
    for layer, expert in np.ndindex(4, 16):
        slots = (expert_of_slot[layer] == expert).nonzero().flatten().tolist()
        assert slots_of_expert[layer, expert].tolist() == slots + [-1] * (replicas.max() - len(slots))
        assert replicas[layer, expert] == len(slots)


def test_what_we_cannot_plan_is_left_to_the_engine_with_a_warning(fake_vllm, fake_sglang, caplog):
    assert through_vllm(fake_vllm, LOAD, 2, 17, None) == "built-in"
    assert through_sglang(fake_sglang, LOAD, 4, 5, None, algorithm="elasticity_aware") == "built-in"
    assert "too many slots" in caplog.text and "elasticity_aware" in caplog.text


@pytest.mark.parametrize("form", ["1", "runtime"])
def test_a_vllm_process_that_runs_no_model_loads_no_planner(form):
    code = (
        "import sys, types; from eplb.integrations import vllm\n"
        "def rebalance_experts(weight, num_replicas, num_groups, num_nodes, num_ranks, old_global_expert_indices): 0\n"
        "base = type('Base', (), {'rebalance_experts': rebalance_experts})\n"
        "engine = types.SimpleNamespace(AbstractEplbPolicy=base, EPLB_POLICIES={'default': base}, WorkerBase=base)\n"
        "sys.modules['vllm.distributed.eplb.policy'] = sys.modules['vllm.v1.worker.worker_base'] = engine\n"
        "vllm.register(); assert base.has_eplb and not {'numba', 'eplb.worker'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"EPLB_PLUGIN": form})


def test_registering_again_changes_nothing(fake_vllm):
    vllm.register()
    first = fake_vllm.EPLB_POLICIES["default"]
    vllm.register()
    assert fake_vllm.EPLB_POLICIES["default"] is first and issubclass(first, fake_vllm.AbstractEplbPolicy)


@pytest.mark.parametrize(
    "change",
    [
        lambda module: delattr(module, "EPLB_POLICIES"),
        lambda module: module.EPLB_POLICIES.clear(),
        lambda module: setattr(module.AbstractEplbPolicy, "rebalance_experts", lambda weight, config: None),
    ],
)
def test_changed_vllm_interface_is_a_clear_error(fake_vllm, change):
    change(fake_vllm)
    with pytest.raises(eplb.EplbError, match=r"has changed.*vLLM 0\.33\.0.*unset EPLB_PLUGIN"):
        vllm.register()


@pytest.mark.parametrize(
    "change",
    [
        lambda engine: delattr(engine, "HookRegistry"),
        lambda engine: delattr(engine, "get_global_expert_location_metadata"),
        lambda engine: setattr(engine, "rebalance_experts", lambda tokens_per_expert, config: None),
    ],
)
def test_changed_sglang_interface_is_a_clear_error(fake_sglang, change):
    change(fake_sglang)
    with pytest.raises(SystemExit, match=r"has changed.*SGLang 0\.5\.23.*unset EPLB_PLUGIN"):
        sglang.register()
