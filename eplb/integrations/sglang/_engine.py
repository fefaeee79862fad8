"""One model's slots, tables and counters in SGLang."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from eplb.integrations.plugin.runtime import SlotEngine, replica_slots
from eplb.worker import Weights


def nearest_replicas(slots: np.ndarray, replicas: np.ndarray, rank: int, per_rank: int, per_node: int) -> np.ndarray:
    """`[layers, experts]`: the one slot to which `rank` sends each expert's tokens under SGLang's static dispatch.

    That is its own, else the first on its node if other nodes have some too, else a turn among all of them.
    `slots` and `replicas` are as `replica_slots` gives them, and a node has `per_node` ranks.
    """
    holders = np.where(slots < 0, -1, slots // per_rank)
    own, near = holders == rank, (holders // per_node == rank // per_node) & (slots >= 0)
    choice = (rank + np.arange(slots.shape[1])) % replicas
    choice = np.where(near.any(-1) & (near.sum(-1) < replicas), near.argmax(-1), choice)
    choice = np.where(own.any(-1), own.argmax(-1), choice)
    return np.take_along_axis(slots, choice[..., None], -1)[..., 0]


class SglangEngine(SlotEngine):
    """SGLang's tables and counters have a row for every layer of the model, dense or on another stage."""

    clears_its_counts = True

    def __init__(
        self,
        metadata: Any,
        weights: Mapping[int, Sequence[torch.Tensor]],
        counters: torch.Tensor,
        *,
        mode: str,
        rank: int,
        nodes: int,
    ) -> None:
        self._metadata, self._weights, self._counters = metadata, weights, counters
        self._rows = rows = sorted(weights.keys())
        ranks, device = metadata.ep_size, counters.device
        self._ranks_per_node = max(ranks // nodes, 1)
        self._all_rows = metadata.physical_to_logical_map_cpu.numpy().reshape(len(counters), ranks, -1).copy()
        # Most models' MoE layers follow each other, and then their counters need no gathering.
        self._span = slice(rows[0], rows[-1] + 1)
        self._scattered = None if rows[-1] + 1 - rows[0] == len(rows) else torch.tensor(rows, device=device)
        self.dispatch = "even" if metadata.logical_to_rank_dispatch_physical_map is None else "nearest"
        super().__init__(self._all_rows[rows], metadata.num_logical_experts, mode, rank, device)

    def weights(self, layer: int) -> Weights:
        return {f"tensor {index}": part for index, part in enumerate(self._weights[self._rows[layer]])}

    def slot_counts(self) -> torch.Tensor:
        return self._counters[self._span] if self._scattered is None else self._counters[self._scattered]

    def tables(self, layout: np.ndarray, width: int) -> list[tuple[torch.Tensor, np.ndarray]]:
        live, whole = self._metadata, self._all_rows.copy()
        whole[self._rows] = layout
        whole = whole[self._span]
        slots, replicas = replica_slots(whole, self.num_experts, width)
        replicas = replicas.clip(max=width)  # only a dense layer's row can have more
        tables = [
            (live.physical_to_logical_map, whole.reshape(len(whole), -1)),
            (live.physical_to_logical_map_cpu, whole.reshape(len(whole), -1)),
            (live.logical_to_all_physical_map[..., :width], slots),
            (live.logical_to_all_physical_map_cpu[..., :width], slots),
            (live.logical_to_all_physical_map_num_valid, replicas),
        ]
        if self.dispatch == "nearest":
            nearest = nearest_replicas(slots, replicas, self.rank, layout.shape[2], self._ranks_per_node)
            tables.append((live.logical_to_rank_dispatch_physical_map, nearest))
        return [(table[self._span], values) for table, values in tables]

    def restore(self) -> None:
        for table in (self._metadata.logical_to_all_physical_map, self._metadata.logical_to_all_physical_map_cpu):
            table[self._span] = -1
