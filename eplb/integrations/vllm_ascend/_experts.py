"""What both of vllm-ascend's runners share under the runtime: their experts' tensors, and what they refuse."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch

from eplb.integrations.plugin.driver import RuntimeSettings, refuse
from eplb.integrations.plugin.expert_tensors import ExpertTensors, Known
from eplb.integrations.vllm.runtime import is_reloading

ADVICE = "Choose a checkpoint with dynamic activation scales, such as W8A8_DYNAMIC or W4A8_DYNAMIC."
LORA = "LoRA on the experts: the adapters would not move with them. Merge them into the model."

_FRACTAL_NZ, _PLAIN_FORMATS = 29, (-1, 0, 1, 2, 30)
_FIRST_950 = 260  # torch_npu's number for that chip
_KNOWN = Known(
    names=(
        # A rank's own maps and counters.
        *("(_?ascend_|global_|_)?expert_map", "expert_mask", "log2phy", "moe_load", "load_counter"),
        "expert_(global_to_physical|physical_to_global|local_to_global)",
        # By logical expert or by token, on every rank.
        *("e_score_correction_bias", "hash_indices_table", "tid2eid"),
        # Written anew in each pass.
        *("ascend_pertoken_scale", "ascend_mc2_mask"),
        # Until 0.23 one module is the whole layer.
        *("_?gate", "_?shared_experts", "runner"),
    ),
    classes=(
        *("FusedMoEPrepareAndFinalize", "ExpertMapManager", "EplbLayerState", "SharedExperts", "MoERunner"),
        *("FusedMoEConfig", "FusedMoEParallelConfig", "VllmConfig", "FusedMoERouter"),
    ),
)


def shared_refusals(ascend_config: Any, settings: RuntimeSettings) -> dict[str, object]:
    return {
        "mix_placement. Use EPLB_PLUGIN=1, the planner alone.": ascend_config.mix_placement,
        "EPLB_DISPATCH=level in vllm-ascend, which picks the replicas itself. Unset it.": settings.dispatch == "level",
    }


class AscendTensors(ExpertTensors):
    """vllm-ascend lists quantised experts as a tensor for each slot. The walk through the layer finds those."""

    def __init__(self, index: int, experts: Any, listed: Callable[[], Iterable[Any]]) -> None:
        self._lists: set[int] = set()  # the addresses of their first tensors

        def stacked() -> list[torch.Tensor]:
            parts = list(listed())
            self._lists = {part[0].data_ptr() for part in parts if not isinstance(part, torch.Tensor)}
            return [part for part in parts if isinstance(part, torch.Tensor)]

        name, reloading = getattr(experts, "layer_name", f"MoE layer {index}"), partial(is_reloading, experts)
        super().__init__(name, experts, stacked, _KNOWN, slots=experts.local_num_experts, is_reloading=reloading)
        if self._lists - {part[0].data_ptr() for part in self.weights().values()}:
            raise TypeError(f"{name} does not hold all the tensors that it lists")

    @property
    def unlisted(self) -> frozenset[str]:
        survey = self.survey()
        return frozenset(name for name in survey.unlisted if survey.moving[name][0].data_ptr() not in self._lists)


def refuse_unsafe_formats(layers: Sequence[ExpertTensors]) -> None:
    """A move rebuilds a slot from its format's number. The other variants of NZ also depend on the first cast."""
    for layer in layers:
        for name, part in layer.weights().items():
            if part[0].device.type != "npu":
                continue
            torch_npu, stacked = import_module("torch_npu"), isinstance(part, torch.Tensor)
            form = int(torch_npu.get_npu_format(part if stacked else part[0]))
            safe = form == _FRACTAL_NZ and not stacked and torch_npu.npu.get_soc_version() < _FIRST_950
            reason = (
                f"{name} of {layer.name} in Ascend's format {form}. eplb can copy only ND safely, and on Atlas A2 and "
                "A3 also FRACTAL_NZ (29) where each slot has a tensor of its own. Set weight_nz_mode and "
                "enable_fused_mc2 to 0 in --additional-config, or unset EPLB_PLUGIN."
            )
            refuse({reason: form not in _PLAIN_FORMATS and not safe})
