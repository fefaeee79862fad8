"""Our planner as vLLM's EPLB policy."""

import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

from eplb.integrations.plugin import Policy, Releases, check_parameters, hook

VLLM = Releases("vLLM", ("0.33.0", "0.36.0"))
_SHAPE, _LIVE = ("num_replicas", "num_groups", "num_nodes"), "old_global_expert_indices"


def _plan(policy: Policy, load: Any, slots: int, groups: int, nodes: int, ranks: int, live: Any) -> Any:
    """None leaves it to vLLM's own policy."""
    import torch

    layout = None if slots % ranks else policy.plan(load, ranks, slots // ranks, nodes, groups, live)
    return None if layout is None else torch.from_numpy(layout.reshape(len(layout), -1))


class _TakesStats:
    """From vLLM 0.35 on a policy is an object, which is pickled for a planning process."""

    def __init__(self, policy: Policy, builtin: Any) -> None:
        self._policy, self._builtin = policy, builtin()

    def __setstate__(self, state: dict[str, Any]) -> None:
        from eplb.planner import warm_up

        vars(self).update(state)
        # vLLM gives this call and each plan a minute, which compiling could use up.
        threading.Thread(target=warm_up, name="eplb-compile", daemon=True).start()

    def rebalance_experts(self, stats: Any, old_global_expert_indices: Any = None) -> Any:
        shape, live = (stats.num_replicas, stats.num_groups, stats.num_nodes, stats.num_gpus), old_global_expert_indices
        planned = _plan(self._policy, stats.global_expert_load_window, *shape, live)
        return self._builtin.rebalance_experts(stats, live) if planned is None else planned


def replace_policy(releases: Releases = VLLM) -> Callable[[Any], None]:
    """Returns what to call with each new worker."""
    module = import_module("vllm.distributed.eplb.policy")
    base, policies = module.AbstractEplbPolicy, module.EPLB_POLICIES
    builtin, policy = policies["default"], Policy(releases, "EPLB policy")
    if others := set(getattr(base, "__abstractmethods__", ())) - {"rebalance_experts"}:
        raise TypeError(f"a policy now also needs {', '.join(sorted(others))}")

    class TakesArguments(base):  # type: ignore[misc, valid-type]
        @classmethod
        def rebalance_experts(
            cls,
            weight: Any,
            num_replicas: int,
            num_groups: int,
            num_nodes: int,
            num_ranks: int,
            old_global_expert_indices: Any = None,
        ) -> Any:
            arguments = weight, num_replicas, num_groups, num_nodes, num_ranks, old_global_expert_indices
            planned = _plan(policy, *arguments)
            return builtin.rebalance_experts(*arguments) if planned is None else planned

    # vLLM's config accepts no other name, and its state module holds this very dict.
    if hasattr(module, "EplbStats"):
        check_parameters(base.rebalance_experts, "self", "stats", _LIVE)
        check_parameters(module.EplbStats, "global_expert_load_window", *_SHAPE, "num_gpus")
        base.register(_TakesStats)
        policies["default"] = lambda: _TakesStats(policy, builtin)
    else:
        check_parameters(base.rebalance_experts, "weight", *_SHAPE, "num_ranks", _LIVE)
        policies["default"] = TakesArguments

    def on_worker(worker: Any) -> None:
        # Only once the model is loaded: before that, vLLM may walk through all modules, and it trips over numba's.
        hook(worker, "load_model", after=lambda **_: policy.start(worker.vllm_config.parallel_config.enable_eplb))

    return on_worker
