"""One model's slots, tables and counters in vLLM."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from eplb.integrations.plugin.runtime import SlotEngine, replica_slots
from eplb.worker import Weights
from eplb.worker.native import Router


def layout_of(model_state: Any, ranks: int) -> np.ndarray:
    table = model_state.physical_to_logical_map
    return np.array(table.cpu().numpy()).reshape(len(table), ranks, -1)


class VllmEngine(SlotEngine):
    can_drain = True

    def __init__(
        self, state: Any, model_state: Any, mode: str, rank: int, ranks: int, routers: Sequence[Router] = ()
    ) -> None:
        """`state` is vLLM's `EplbState`, and `model_state` one of its `model_states`. `routers` level each step."""
        self._state, self._model_state, self._routers = state, model_state, routers
        if routers:
            self.dispatch = "split"
        device = model_state.physical_to_logical_map.device
        super().__init__(layout_of(model_state, ranks), model_state.model.num_logical_experts, mode, rank, device)

    def weights(self, layer: int) -> Weights:
        return {f"tensor {index}": part for index, part in enumerate(self._model_state.model.expert_weights[layer])}

    def slot_counts(self) -> torch.Tensor:
        return self._model_state.expert_load_pass

    def tables(self, layout: np.ndarray, width: int) -> list[tuple[torch.Tensor, np.ndarray]]:
        live = self._model_state
        slots, replicas = replica_slots(layout, self.num_experts, width)
        return [
            (live.physical_to_logical_map, layout.reshape(len(layout), -1)),
            (live.logical_to_physical_map[..., :width], slots),
            (live.logical_replica_count, replicas),
            *((router.table, router.table_for(layout[layer]).numpy()) for layer, router in enumerate(self._routers)),
        ]

    def restore(self) -> None:
        self._model_state.logical_to_physical_map.fill_(-1)
        self._state.should_record_tensor.fill_(True)
        for router in self._routers[:1]:
            router.restore()
