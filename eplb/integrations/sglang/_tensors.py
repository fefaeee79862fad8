"""Where SGLang keeps its experts' tensors, and what else hangs beside them."""

from typing import Any

from eplb.integrations.plugin.expert_tensors import ExpertTensors, Known

ADVICE = (
    "Choose another expert kernel with --moe-runner-backend, such as flashinfer_cutlass for NVFP4. For FP8, use a "
    "checkpoint with dynamic activation scales. eplb's docs/quantised.md lists what can move."
)
_KNOWN = Known(
    names=(
        # A rank's own maps and buffers, and what overlaps one pass's steps.
        *("dispatcher", "expert_mask(_gpu)?", "(down_gemm|meta)_overlap_args"),
        # By logical expert, on every rank. There may be just as many of those as slots.
        "correction_bias",
        # Holds buffers, and is handed the weights in each call.
        "_cutedsl_wrapper",
    ),
    classes=("BaseDispatcher", "ServerArgs"),
    mark="_sglang_require_global_experts",  # all ranks' activation scales, from which a rank derives its own
)


def layers_of(model: Any) -> dict[int, ExpertTensors]:
    """By the keys of `routed_experts_weights_of_layer`, whose values are views that were taken once."""
    blocks = {
        block.experts.layer_id: block
        for block in model.modules()
        if hasattr(block, "get_moe_weights") and getattr(block.experts, "uses_expert_location", True)
    }
    # It may be a LazyValue, which cannot be iterated.
    keys = sorted(model.routed_experts_weights_of_layer.keys())
    return {key: _tensors_of(key, blocks[key]) for key in keys}


def _tensors_of(key: int, block: Any) -> ExpertTensors:
    experts, shared = block.experts, block.experts.num_fused_shared_experts
    slots = experts.num_local_experts - shared
    return ExpertTensors(f"layer {key}", experts, block.get_moe_weights, _KNOWN, slots=slots, shared=shared)
