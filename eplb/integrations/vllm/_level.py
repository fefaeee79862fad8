"""eplb's own routing in place of vLLM's, which levels each step's load over the replicas."""

from collections.abc import Sequence
from typing import Any

import torch

from eplb.integrations.plugin import check_parameters
from eplb.worker.native import Router, Tally


def route_with(module: Any, routers: Sequence[Router], counters: torch.Tensor) -> None:
    """Send the layers that count into the rows of `counters` through `routers`. `module` is vLLM's `base_router`."""
    theirs = module.eplb_map_to_physical_and_record
    check_parameters(
        theirs,
        *("topk_ids", "expert_load_view", "logical_to_physical_map", "logical_replica_count"),
        *("record_enabled", "num_unpadded_tokens"),
    )
    by_counters = {row.data_ptr(): router for row, router in zip(counters, routers, strict=True)}

    def eplb_map_to_physical_and_record(
        topk_ids: torch.Tensor,
        expert_load_view: torch.Tensor,
        logical_to_physical_map: torch.Tensor,
        logical_replica_count: torch.Tensor,
        record_enabled: torch.Tensor,
        num_unpadded_tokens: torch.Tensor | None = None,
    ) -> Any:
        router = by_counters.get(expert_load_view.data_ptr())
        if router is None:  # a layer of the process's other model
            tables = logical_to_physical_map, logical_replica_count
            return theirs(topk_ids, expert_load_view, *tables, record_enabled, num_unpadded_tokens)
        tally = Tally(expert_load_view, by_slot=True, valid=num_unpadded_tokens, enabled=record_enabled)
        return router.route(topk_ids, tally, keep_padding=True, dtype=topk_ids.dtype)

    module.eplb_map_to_physical_and_record = eplb_map_to_physical_and_record
