"""SGLang's own expert layers, built and processed as on a GPU."""

# ruff: noqa: E402  the stand-ins must be there before the engine is imported

from contextlib import ExitStack, contextmanager
from importlib import import_module
from unittest.mock import MagicMock, patch

import torch
from engines.quantised import kernels
from engines.quantised.checkpoint import EXPERTS, FORMATS, HIDDEN, RANKS, START, WIDTH, load

kernels.install()

from sglang.srt import runtime_context
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
from sglang.srt.layers import deep_gemm_wrapper, quantization
from sglang.srt.layers.moe import utils
from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import marlin_utils_fp4, mxfp4
from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

from eplb.integrations.sglang._adapter import SglangEngine
from eplb.integrations.sglang._tensors import layers_of

_TYPES = MagicMock(uint4=MagicMock(size_bits=4), uint4b8=MagicMock(size_bits=4))  # sgl_kernel's
quantization.QUANTIZATION_METHODS["awq_marlin"].TYPE_MAP[4] = _TYPES.uint4
import_module("sglang.srt.hardware_backend.gpu.quantization.awq_kernels")
kernels.replace(
    "sglang",
    _is_cpu=False,
    _is_cuda=True,
    ENABLE_JIT_DEEPGEMM=True,
    cutlass_fp8_supported=lambda: True,
    get_device_capability=lambda *_: torch.cuda.get_device_capability(),
    scaled_fp8_quant=kernels.quantise_fp8,
    gptq_marlin_repack=kernels.marlin_repack,
    awq_marlin_repack=kernels.marlin_repack,
    scalar_types=_TYPES,
    reserve_trtllm_mxfp4_moe_workspace=lambda *_, **__: None,
)
# These import their kernels only where there is a GPU.
marlin_utils_fp4.gptq_marlin_repack = kernels.marlin_repack
mxfp4._FI_HAS_SM90_CUTLASS_MXFP4 = True
vars(mxfp4).update(kernels.STAND_INS)


@contextmanager
def _as_rank(case, rank):
    flags = {
        "moe_runner_backend": case.kernel,
        "moe_a2a_backend": case.all_to_all or "none",
        "deepep_mode": "low_latency",
    }
    with (
        runtime_context.get_context().override_server_args(
            tp_size=RANKS, ep_size=RANKS, device="cpu", enable_eplb=True, **flags
        ),
        runtime_context.get_parallel().override(
            moe_ep_rank=rank, moe_tp_rank=0, tp_rank=rank, tp_group=MagicMock(world_size=RANKS, rank_in_group=rank)
        ),
        runtime_context.override_platform(
            is_sm90=case.gpu == 90, is_sm100=case.gpu == 100, is_blackwell=case.gpu == 100
        ),
        patch.multiple(deep_gemm_wrapper, DEEPGEMM_BLACKWELL=case.gpu == 100, DEEPGEMM_SCALE_UE8M0=case.gpu == 100),
        patch.object(torch.cuda, "get_device_capability", lambda *_: divmod(case.gpu, 10)),
    ):
        utils.initialize_moe_config()
        yield


class Block(torch.nn.Module):
    get_moe_weights = DeepseekV2MoE.get_moe_weights


def _build(case, layout, rank, spare_slots):
    settings, block = FORMATS[case.form], Block()
    with _as_rank(case, rank):
        config = settings and quantization.QUANTIZATION_METHODS[settings["quant_method"]].from_config(dict(settings))
        block.num_fused_shared_experts = case.shared
        block.experts = experts = get_moe_impl_class(config)(
            num_experts=layout.size + case.shared * (RANKS if case.all_to_all else 1),
            num_fused_shared_experts=case.shared,
            top_k=2,
            hidden_size=HIDDEN,
            intermediate_size=WIDTH,
            layer_id=0,
            routing_method_type=utils.RoutingMethodType.Renormalize,
            params_dtype=torch.bfloat16,
            quant_config=config,
            prefix="model.layers.0.mlp.experts",
        )
        load(experts, layout, rank, spare_slots=spare_slots)
        experts.quant_method.process_weights_after_loading(experts)
    return block


def build(case, layout, spare_slots=True):
    return [_build(case, layout, rank, spare_slots) for rank in range(RANKS)]


_KERNELS = (
    "MoeRunner.run",
    "cutlass_moe.cutlass_fused_experts_fp8",
    "cutlass_w4a8_moe.cutlass_w4a8_moe",
    "fused_moe_triton.fused_marlin_moe.fused_marlin_moe",
)


class _Reached(Exception):
    pass


def _stop(*args, **kwargs):
    raise _Reached(args, kwargs)


def run_pass(case, block, rank):
    """Run the layer as far as its kernel, and return what that is handed."""
    if case.all_to_all == "megamoe":  # the model hands these to the kernel itself
        return block.experts.mega_l1_weights, block.experts.mega_l2_weights
    routed = StandardTopKOutput(torch.ones(1, 2), torch.tensor([[0, 1]], dtype=torch.int32), torch.ones(1, EXPERTS))
    tokens = StandardDispatchOutput(torch.ones(1, HIDDEN, dtype=torch.bfloat16), None, routed)
    method = block.experts.quant_method
    with _as_rank(case, rank), ExitStack() as stack:
        for kernel in _KERNELS:
            stack.enter_context(patch(f"sglang.srt.layers.moe.{kernel}", _stop))
        try:
            getattr(method, "forward_cuda", method.apply)(layer=block.experts, dispatch_output=tokens)
        except _Reached as reached:
            return reached.args
    raise AssertionError("no kernel was called")


def stages(case):
    return ["start", "fill", "saved layout", "move"]


def listed(block):
    return block.get_moe_weights()


def engine_of(block, rank):
    held, slots = torch.tensor(START.reshape(1, -1)), torch.full((1, EXPERTS, START.size), -1)
    replicas = torch.ones(1, EXPERTS, dtype=torch.long)
    tables = ExpertLocationMetadata(held, held.clone(), slots, slots.clone(), replicas, RANKS, None)
    model = torch.nn.ModuleList([block])
    model.routed_experts_weights_of_layer = {0: listed(block)}
    counters = torch.zeros(1, START.size, dtype=torch.int32)
    return SglangEngine(tables, layers_of(model), counters, mode="a2a", rank=rank, nodes=1)
