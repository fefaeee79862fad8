"""A model's slots, tables and counters in vllm-ascend."""

from typing import Any

import numpy as np
import torch

from eplb.core import InvalidArgumentError
from eplb.integrations.plugin.runtime import SlotEngine, replica_slots
from eplb.worker import Weights

# The kernels read these by slot, but vllm-ascend's own list of an expert's tensors lacks them.
_UNLISTED = ("w13_bias", "w2_bias")


def _start_layout(expert_maps: np.ndarray, slots: int) -> np.ndarray:
    """`expert_maps` is `[layers, ranks, experts]`: the slot of each expert on each rank, or -1."""
    layout = np.full((*expert_maps.shape[:2], slots), -1)
    layer, rank, expert = np.nonzero(expert_maps >= 0)
    layout[layer, rank, expert_maps[layer, rank, expert]] = expert
    for layer_index, rank_index, _ in np.argwhere(layout < 0)[:1]:
        raise InvalidArgumentError(
            f"vllm-ascend's placement gives rank {rank_index} an expert twice in MoE layer {layer_index}, and it then "
            "routes to the wrong slots. Use fewer redundant experts, or make expert_map_path anew with `eplb plan`."
        )
    return layout


class AscendEngine(SlotEngine):
    """Each rank counts the tokens that arrive in its own slots, so the ranks' counts add up in every mode."""

    can_drain = True

    def __init__(self, adaptor: Any, tp_size: int) -> None:
        """`adaptor` is vllm-ascend's `VllmEplbAdaptor`. Call this before any graph is captured."""
        self._layers, self._tp_size = list(adaptor.moe_layers), tp_size
        # The tensors as they are now: a wake-up puts transposed views of the same memory into the layers.
        self._weights: list[dict[str, Any]] = [
            {name: getattr(layer, name) for name in _UNLISTED if getattr(layer, name, None) is not None}
            for layer in self._layers
        ]
        for key, part in adaptor.param_dict.items():
            index, _, name = key.partition(".")
            self._weights[int(index)][name] = part
        expert_maps = adaptor.get_global_expert_map().numpy()
        layout, device = _start_layout(expert_maps, adaptor.num_local_experts), self._layers[0].log2phy.device
        # The layers' counters become rows of one tensor, so that a step reads and clears all of them at once.
        with torch.inference_mode(False):
            self._counts = torch.zeros(len(layout), layout.shape[2], dtype=torch.int64, device=device)
        for layer, row in zip(self._layers, self._counts, strict=True):
            layer.moe_load, layer.multi_stage = row, False
        super().__init__(layout, expert_maps.shape[2], "a2a", adaptor.ep_rank, device)

    def weights(self, layer: int) -> Weights:
        return self._weights[layer]

    def slot_counts(self) -> torch.Tensor:
        return self._counts

    def tables(self, layout: np.ndarray, width: int) -> list[tuple[torch.Tensor, np.ndarray]]:
        # vllm-ascend's rule: a rank sends all its tokens for an expert to one replica, and the ranks take turns.
        slots, replicas = replica_slots(layout, self.num_experts, width)
        turn = sum(divmod(self.rank, self._tp_size)) + np.arange(self.num_experts) if self._tp_size > 1 else self.rank
        chosen = np.take_along_axis(slots, (turn % replicas)[..., None], axis=2)[..., 0]
        return [(layer.log2phy, row) for layer, row in zip(self._layers, chosen, strict=True)]
