"""Our planner as SGLang's EPLB algorithm."""

import logging
from importlib import import_module
from typing import Any

from eplb.integrations.plugin import Policy, Releases, check_parameters

SGLANG = Releases("SGLang", ("0.5.23", "1.0.1"))
_ALGORITHMS = "sglang.srt.eplb.eplb_algorithms"


def replace_algorithm() -> None:
    with SGLANG.looking_inside():
        hooks = import_module("sglang.srt.plugins.hook_registry")
        add_hook, around, after = hooks.HookRegistry.register, hooks.HookType.AROUND, hooks.HookType.AFTER
        get_metadata = import_module("sglang.srt.eplb.expert_location").get_global_expert_location_metadata
        check_parameters(
            import_module(_ALGORITHMS).rebalance_experts,
            *("tokens_per_expert", "num_physical_experts", "num_local_physical_experts"),
            *("num_groups", "num_nodes", "algorithm"),
        )
    policy = Policy(SGLANG, "EPLB algorithm")

    def rebalance_experts(
        builtin: Any,
        tokens_per_expert: Any,
        num_physical_experts: int,
        num_local_physical_experts: int,
        num_groups: int | None,
        num_nodes: int,
        algorithm: Any,
    ) -> Any:
        import torch

        from eplb.planner import slot_tables

        with SGLANG.looking_inside():
            name, metadata = algorithm.name, get_metadata()
            live = None if metadata is None else metadata.physical_to_logical_map_cpu
        slots, layout = num_local_physical_experts, None
        if name.startswith("elasticity_aware"):
            policy.say(logging.WARNING, "eplb leaves --eplb-algorithm %s to SGLang, which knows the failed ranks", name)
        else:
            groups = num_groups if name.endswith("_hierarchical") else 1
            rule = "even" if getattr(metadata, "logical_to_rank_dispatch_physical_map", None) is None else "nearest"
            nodes = num_nodes if rule == "nearest" or name.endswith("_hierarchical") else 1
            layout = policy.plan(tokens_per_expert, num_physical_experts // slots, slots, nodes, groups, live, rule)
        if layout is None:
            return builtin(tokens_per_expert, num_physical_experts, slots, num_groups, num_nodes, algorithm)
        return tuple(map(torch.from_numpy, slot_tables(layout, tokens_per_expert.shape[-1])))

    def start(result: None, runner: Any) -> None:
        # Not at registration: SGLang sets up its logging later, and most of its processes never plan.
        if not runner.is_draft_worker:
            policy.start(runner.eplb_manager is not None)

    with SGLANG.looking_inside():
        add_hook("sglang.srt.model_executor.model_runner.ModelRunner.initialize", start, after)
        add_hook(f"{_ALGORITHMS}.rebalance_experts", rebalance_experts, around)
