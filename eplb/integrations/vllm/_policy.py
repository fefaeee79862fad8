"""Our planner as vLLM's EPLB policy."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from eplb.integrations.plugin import Policy, Releases, check_parameters, hook

VLLM = Releases("vLLM", ("0.33.0",))


def replace_policy() -> Callable[[Any], None]:
    """Returns what to call with each new worker."""
    module = import_module("vllm.distributed.eplb.policy")
    base, policies = module.AbstractEplbPolicy, module.EPLB_POLICIES
    builtin = policies["default"]
    check_parameters(
        base.rebalance_experts,
        *("weight", "num_replicas", "num_groups", "num_nodes", "num_ranks", "old_global_expert_indices"),
    )
    if others := set(getattr(base, "__abstractmethods__", ())) - {"rebalance_experts"}:
        raise TypeError(f"a policy now also needs {', '.join(sorted(others))}")
    policy = Policy("vllm", "vLLM's EPLB policy")

    class EplbPolicy(base):  # type: ignore[misc, valid-type]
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
            import torch

            live = old_global_expert_indices
            slots, left_over = divmod(num_replicas, num_ranks)
            layout = None if left_over else policy.plan(weight, num_ranks, slots, num_nodes, num_groups, live)
            if layout is None:
                return builtin.rebalance_experts(weight, num_replicas, num_groups, num_nodes, num_ranks, live)
            return torch.from_numpy(layout.reshape(len(layout), -1))

    # vLLM's config accepts no other name, and its state module holds this very dict.
    policies["default"] = EplbPolicy

    def on_worker(worker: Any) -> None:
        # Only once the model is loaded: before that, vLLM may walk through all modules, and it trips over numba's.
        hook(worker, "load_model", after=lambda **_: policy.start(worker.vllm_config.parallel_config.enable_eplb))

    return on_worker
