"""Our planner as SGLang's EPLB algorithm. SGLang imports this in every process, so it stays light."""

from importlib import import_module
from typing import Any

from eplb.integrations.plugin import Policy, check_parameters, engine_interface, is_enabled

_ALGORITHMS = "sglang.srt.eplb.eplb_algorithms"


def register() -> None:
    """The `sglang.srt.plugins` entry point. Does nothing unless EPLB_PLUGIN=1."""
    if not is_enabled():
        return
    with engine_interface("SGLang", "0.5.23"):
        hooks = import_module("sglang.srt.plugins.hook_registry")
        add_hook, around = hooks.HookRegistry.register, hooks.HookType.AROUND
        get_metadata = import_module("sglang.srt.eplb.expert_location").get_global_expert_location_metadata
        check_parameters(
            import_module(_ALGORITHMS).rebalance_experts,
            *("tokens_per_expert", "num_physical_experts", "num_local_physical_experts"),
            *("num_groups", "num_nodes", "algorithm"),
        )
    policy = Policy("sglang")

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

        with engine_interface("SGLang", "0.5.23"):
            name, metadata = algorithm.name, get_metadata()
            live = None if metadata is None else metadata.physical_to_logical_map_cpu
        slots, layout = num_local_physical_experts, None
        if name.startswith("elasticity_aware"):
            policy.log.warning("eplb leaves --eplb-algorithm %s to SGLang, which knows the failed ranks", name)
        else:
            nodes = num_nodes if name.endswith("_hierarchical") else 1
            layout = policy.plan(tokens_per_expert, num_physical_experts // slots, slots, nodes, num_groups, live)
        if layout is None:
            return builtin(tokens_per_expert, num_physical_experts, slots, num_groups, num_nodes, algorithm)
        return tuple(map(torch.from_numpy, slot_tables(layout, tokens_per_expert.shape[-1])))

    with engine_interface("SGLang", "0.5.23"):
        add_hook(f"{_ALGORITHMS}.rebalance_experts", rebalance_experts, around)
    policy.log.info("eplb is SGLang's EPLB algorithm")
