"""One model's slots, tables and counters in vLLM."""

from typing import Any

import numpy as np
import torch

from eplb.integrations.plugin.runtime import SlotEngine, replica_slots
from eplb.worker import Weights


class VllmEngine(SlotEngine):
    can_drain = True

    def __init__(self, state: Any, model_state: Any, mode: str, rank: int, ranks: int) -> None:
        """`state` is vLLM's `EplbState`, and `model_state` one of its `model_states`."""
        self._state, self._model_state = state, model_state
        table = model_state.physical_to_logical_map
        layout = table.cpu().numpy().reshape(len(table), ranks, -1).copy()
        super().__init__(layout, model_state.model.num_logical_experts, mode, rank, table.device)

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
        ]

    def restore(self) -> None:
        self._model_state.logical_to_physical_map.fill_(-1)
        self._state.should_record_tensor.fill_(True)
