"""vLLM's own expert layers, built and processed as on a GPU."""

# ruff: noqa: E402  the stand-ins must be there before the engine is imported

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from engines.quantised import kernels
from engines.quantised.checkpoint import EXPERTS, FORMATS, HIDDEN, RANKS, SLOTS, START, WIDTH, load

kernels.install()

from vllm import _custom_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.layers.fused_moe import (
    all2all_utils,
    deep_gemm_mega_moe as mega,
    layer as factory,
    modular_kernel,
)
from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig
from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum

from eplb.integrations.vllm._adapter import VllmEngine
from eplb.integrations.vllm._tensors import layers_of

_MEGA, _NAME = "deep_gemm_mega_moe", "model.layers.0.mlp.experts"


def _runs_anywhere(is_supported):
    def check(cls, *args):
        with patch.object(cls, "_supports_current_device", lambda: True):
            return is_supported(cls, *args)

    return staticmethod(check)


with patch.object(type(current_platform), "check_and_update_config"):
    CONFIG = VllmConfig()
for name in {each["quant_method"] for each in FORMATS.values() if each} - {"w8a8_int8", "w4afp8", "mxfp8"}:
    get_quantization_config(name)
modular_kernel.FusedMoEExperts.is_supported_config = _runs_anywhere(modular_kernel.FusedMoEExperts.is_supported_config)
all2all_utils.DeepEPHTPrepareAndFinalize = deepep_ht.DeepEPHTPrepareAndFinalize
all2all_utils.DeepEPLLPrepareAndFinalize = deepep_ll.DeepEPLLPrepareAndFinalize
all2all_utils.DEEPEP_QUANT_BLOCK_SHAPE = deepep_ll.DEEPEP_QUANT_BLOCK_SHAPE
_custom_ops.scaled_fp8_quant = kernels.quantise_fp8
_custom_ops.gptq_marlin_repack = kernels.marlin_repack
kernels.replace(
    "vllm",
    get_mk_alignment_for_contiguous_layout=lambda: [128, 128],
    is_deep_gemm_e8m0_used=lambda: current_platform.is_device_capability(100),
    check_deep_gemm_mega_moe_supported=lambda *_: None,
)
type(current_platform).supports_fp8 = classmethod(lambda _: True)
CONFIG.compilation_config.max_cudagraph_capture_size = 0
type(current_platform).num_compute_units = classmethod(lambda *_: 4)


def _mega_layer(case, rank):
    return mega.DeepGemmMegaMoEExperts(
        CONFIG,
        num_experts=START.size,
        num_local_experts=SLOTS,
        num_logical_experts=EXPERTS,
        experts_start_idx=rank * SLOTS,
        top_k=2,
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        activation=mega.MegaMoEActivation(),
        weight_format=mega.MEGA_MOE_WEIGHT_FORMATS[case.form.split()[-1].lower()],
        prefix=_NAME,
    )


def _layer(case):
    settings = FORMATS[case.form]
    return factory.FusedMoEFactory(
        num_experts=EXPERTS,
        top_k=2,
        hidden_size=HIDDEN,
        intermediate_size=WIDTH,
        params_dtype=torch.bfloat16,
        quant_config=settings and get_quantization_config(settings["quant_method"]).from_config(dict(settings)),
        prefix=_NAME,
        enable_eplb=True,
        num_redundant_experts=START.size - EXPERTS,
    )


@contextmanager
def _as_rank(case, rank):
    by_data = bool(case.all_to_all)
    parallel = FusedMoEParallelConfig(
        **{"tp_size": 1, "pcp_size": 1, "dp_size": RANKS if by_data else 1, "ep_size": RANKS, "sp_size": 1},
        **{"tp_rank": 0, "pcp_rank": 0, "dp_rank": rank * by_data, "ep_rank": rank},
        use_ep=True,
        all2all_backend=case.all_to_all or "allgather_reducescatter",
        enable_eplb=True,
    )
    buffer = SimpleNamespace(received=torch.full((SLOTS, 8), float(rank)))
    manager = SimpleNamespace(world_size=RANKS, dp_world_size=RANKS, rank=rank, get_handle=lambda _: buffer)
    group = MagicMock(world_size=1, rank_in_group=0, device_communicator=SimpleNamespace(all2all_manager=manager))
    capability = classmethod(lambda *_, **__: DeviceCapability(*divmod(case.gpu, 10)))
    CONFIG.kernel_config.moe_backend = case.kernel
    CONFIG.compilation_config.static_forward_context.clear()
    with (
        set_current_vllm_config(CONFIG),
        patch.multiple(parallel_state, _TP=group, _EP=group),
        patch.object(factory, "make_parallel_config", lambda **_: parallel),
        patch.multiple(type(current_platform), _enum=PlatformEnum.CUDA, get_device_capability=capability),
    ):
        yield


def _reload(layer, fill):
    """vLLM's layerwise reload, all through which eplb must see the tensors that it ends in."""
    experts, (tensors,) = layer.routed_experts, layers_of(SimpleNamespace(moe_layers=[layer]))
    before = {name: part.data_ptr() for name, part in tensors.weights().items()}

    def materialize(*args, real=layerwise.materialize_layer):
        assert any(parameter.is_meta for parameter in experts.parameters())
        for step in (partial(real, *args), fill):
            assert {name: part.data_ptr() for name, part in tensors.weights().items()} == before
            step()

    layerwise.get_layerwise_info(experts).reset()  # as the first load does where it quantises
    layerwise.initialize_layerwise_reload(experts)
    with patch.object(layerwise, "materialize_layer", materialize):
        layerwise._layerwise_process(experts, layerwise.get_layerwise_info(experts))


def _build(case, layout, rank, all_reduce, spare_slots=True, reloaded=False):
    with _as_rank(case, rank), patch.object(torch.distributed, "all_reduce", all_reduce):
        if case.kernel == _MEGA:
            load(layer := _mega_layer(case, rank), layout, rank, spare_slots=spare_slots)
            getattr(layer, "process_weights_after_loading", bool)()  # from 0.36 on
            return layer
        experts = (layer := _layer(case)).routed_experts
        layerwise.record_metadata_for_reloading(experts)
        (fill := partial(load, experts, layout, rank, spare_slots=spare_slots))()
        experts.quant_method.process_weights_after_loading(experts)
        if reloaded:
            _reload(layer, fill)
    return layer


def build(case, layout, **options):
    """Each rank's layer. Ranks are built in turn, so a first round notes what each would put into an all-reduce."""
    given = [[] for _ in layout]
    layers = [
        _build(case, layout, rank, lambda value, own=own, **_: own.append(value.clone()), **options)
        for rank, own in enumerate(given)
    ]
    for rank in range(RANKS) if given[0] else ():
        largest = (torch.stack(each).amax(0) for each in zip(*given, strict=True))
        layers[rank] = _build(case, layout, rank, lambda value, each=largest, **_: value.copy_(next(each)), **options)
    return layers


def stages(case):
    return ["start", "fill", "saved layout", "move", *["reload"] * (case.kernel != _MEGA)]


def listed(layer):
    return list(layer.get_expert_weights())


def run_pass(case, layer, rank):
    """Run the layer as far as its kernel's object, and return what that is handed."""
    if case.kernel == _MEGA:
        return layer.l1_weights, layer.l2_weights
    experts, routing = layer.routed_experts, (torch.ones(1, 2), torch.tensor([[0, 1]], dtype=torch.int32))
    kernel = experts.quant_method.moe_kernel
    with _as_rank(case, rank), patch.object(type(kernel), "apply") as apply:
        experts.forward_modular(torch.ones(1, HIDDEN, dtype=torch.bfloat16), *routing)
    return apply.call_args.args, apply.call_args.kwargs, kernel


def engine_of(layer, rank):
    live = SimpleNamespace(
        model=SimpleNamespace(num_logical_experts=EXPERTS, moe_layers=[layer]),
        physical_to_logical_map=torch.tensor(START.reshape(1, -1)),
        logical_to_physical_map=torch.full((1, EXPERTS, START.size), -1),
        logical_replica_count=torch.ones(1, EXPERTS, dtype=torch.long),
        expert_load_pass=torch.zeros(1, START.size, dtype=torch.int32),
    )
    return VllmEngine(SimpleNamespace(should_record_tensor=torch.ones(())), live, "a2a", rank, RANKS)
