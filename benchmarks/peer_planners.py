"""Published planners, run from their wheels on PyPI without installing the engines around them.

Each factory returns a function from a window's load `[steps, layers, experts]` and the live layout to a new layout.
"""

import importlib
import importlib.abc
import importlib.util
import sys
import zipfile
from functools import cache
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np
import torch

from eplb.core._layout import replica_counts

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from engine_wheels import CACHE, VERSIONS, wheel


@cache
def sources(engine):
    """The folder with the engine's balancer files. The wheel is downloaded on first use."""
    target = CACHE / f"{engine}-{VERSIONS[engine]}-sources"
    with zipfile.ZipFile(wheel(engine)) as archive:
        for name in archive.namelist():
            if "eplb" in name and name.endswith(".py") and not (target / name).exists():
                archive.extract(name, target)
    return target


class EngineFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports an engine's balancer modules for real, and mocks of whatever else they ask for."""

    def find_spec(self, name, path, target=None):
        engine = name.partition(".")[0]
        if engine not in (*VERSIONS, "torch_npu"):
            return None
        if "eplb" in name and (file := sources(engine) / f"{name.replace('.', '/')}.py").exists():
            return importlib.util.spec_from_file_location(name, file)
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module):
        def attribute(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock()

        module.__getattr__ = attribute


sys.meta_path.insert(0, EngineFinder())


def tokens_per_slot(load, layout):
    shared = load / replica_counts(layout, load.shape[-1])
    return shared[:, np.arange(len(layout))[:, None, None], layout]


def deepseek(ranks):
    """DeepSeek's EPLB, in SGLang's copy."""
    rebalance = importlib.import_module("sglang.srt.eplb.eplb_algorithms.deepseek").rebalance_experts
    return lambda load, live: rebalance(torch.tensor(load.sum(0)), live[0].size, 1, 1, ranks, False)[0]


def vllm(ranks):
    rebalance = importlib.import_module("vllm.distributed.eplb.policy.default").DefaultEplbPolicy.rebalance_experts
    return lambda load, live: rebalance(
        torch.tensor(load.sum(0)), live[0].size, 1, 1, ranks, torch.tensor(live).flatten(1)
    )


def swift(ranks):
    """SwiftBalancer, from vllm-ascend."""
    balancer = importlib.import_module("vllm_ascend.eplb.core.policy.policy_swift_balancer").SwiftBalanceEplb
    with patch("torch.npu", MagicMock(**{"device_count.return_value": 8}), create=True):
        rebalance = balancer().rebalance_experts
    return lambda load, live: rebalance(torch.tensor(live), torch.tensor(tokens_per_slot(load, live).sum(0)))[-1]


def flashlb(ranks):
    """FlashLB, from vllm-ascend."""
    module = importlib.import_module("vllm_ascend.eplb.core.policy.policy_flashlb")
    module.get_dynamic_eplb_group = MagicMock(**{"return_value.world_size": ranks})
    rebalance = module.FlashLB().rebalance_experts
    return lambda load, live: rebalance(live.copy(), tokens_per_slot(load, live))[-1]


PEERS = {factory.__name__: factory for factory in (deepseek, vllm, swift, flashlb)}
