"""Stand-ins for the compiled code that prepares weights. Like the real code, each keeps an expert's bytes together."""

import enum
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from unittest.mock import MagicMock

import torch


def _reversed_rows(cache, weight, *_, **__):
    return torch.arange(len(weight)).flip(0)


def _shuffled(matrix, *_, **__):
    return matrix.view(torch.uint8).flip(-2).view(matrix.dtype)


def _interleaved(scales):
    """Within tiles of 128 rows."""
    return _shuffled(scales.reshape(-1, 128, scales.shape[-1])).flatten()


def _in_blocks(matrix, block):
    return matrix.view(len(matrix), -1, block).transpose(0, 1).contiguous()


def _mma_view(scales, m, k, num_groups, sf_vec_size=16):
    """A view with the experts last."""
    return scales.view(num_groups, m // 128, k // sf_vec_size // 4, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)


def marlin_repack(b_q_weight, *args, **kwargs):
    size_k = kwargs["size_k"] if "size_k" in kwargs else next(each for each in args if isinstance(each, int))
    return b_q_weight.flip(0).reshape(size_k // 16, -1)


def quantise_fp8(values, scale, *_, **__):
    return (values.float() / scale).to(torch.float8_e4m3fn), scale


def _column_major(sf, *_, **__):
    """DeepGEMM's layout of scales, whose columns are padded to 16 bytes."""
    *experts, rows, columns = sf.shape
    return sf.new_zeros(*experts, columns, -(-rows // 4) * 4).mT[..., :rows, :].copy_(sf)


def _packed_exponents(sf):
    exponents = (sf.view(torch.int32) >> 23).to(torch.uint8)
    return _column_major(torch.nn.functional.pad(exponents, (0, -sf.shape[-1] % 4)).view(torch.int32))


def _required_layout(sf, mn, k, recipe, *_, disable_ue8m0_cast=False, **__):
    if disable_ue8m0_cast:
        return sf
    return _packed_exponents(sf.float().repeat_interleave(recipe[-2], dim=-2)[..., :mn, :].contiguous())


class _Wrapper:
    """FlashInfer's holder of a kernel's buffers, whose contents are each rank's own."""

    def __init__(self, **settings):
        vars(self).update(settings)
        self._output = torch.full((settings["num_local_experts"], 8), float(settings["local_expert_offset"]))


STAND_INS = {
    **dict.fromkeys(("_maybe_get_cached_w3_w1_permute_indices", "get_w2_permute_indices_with_cache"), _reversed_rows),
    **dict.fromkeys(("reorder_rows_for_gated_act_gemm", "shuffle_matrix_a", "shuffle_matrix_sf_a"), _shuffled),
    **dict.fromkeys(
        ("interleave_moe_weights_for_sm90_mixed_gemm", "interleave_moe_scales_for_sm90_mixed_gemm"),
        lambda each, *_, **__: each.flip(1),
    ),
    **dict.fromkeys(("nvfp4_block_scale_interleave", "block_scale_interleave"), _interleaved),
    "get_shuffle_matrix_a_row_indices": lambda matrix, *_, **__: _reversed_rows(None, matrix),
    "get_shuffle_matrix_sf_a_row_indices": lambda matrix, *_, **__: _reversed_rows(None, matrix),
    "interleave_cute_dsl_moe_weights": lambda weights, scales, **_: (
        weights.flip(1),
        scales.view(torch.uint8).flip(1).view(scales.dtype),
    ),
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": _packed_exponents,
    "get_tma_aligned_size": lambda size, width: -(-size * width // 16) * 16 // width,
    "transform_ue4m3_sf_into_required_layout": lambda scales, _: _column_major(scales.view(torch.int32)),
    "transform_weights_for_mega_moe": lambda *pairs, **_: [(each.flip(1), scales.flip(1)) for each, scales in pairs],
    "convert_to_block_layout": _in_blocks,
    "convert_sf_to_mma_layout": _mma_view,
    "transform_sf_into_required_layout": _required_layout,
    "CuteDslMoEWrapper": _Wrapper,
    "ActivationType": enum.IntEnum(
        "ActivationType", "Gelu Relu Silu Swiglu Geglu SwigluBias Relu2 Identity Situ ClampedRelu2 GegluTanh SwigluStep"
    ),
}


class _Package(ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return STAND_INS.get(name) or MagicMock(name=name)


class _Finder:
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("flashinfer", "deep_gemm", "deep_ep", "hpc"):
            return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _Package(spec.name)

    def exec_module(self, module):
        pass


def install():
    """Make the GPU's packages importable, and let the CPU be the GPU."""
    sys.meta_path.append(_Finder())
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.empty_cache = torch.accelerator.empty_cache = lambda: None
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: "cpu"
    torch.cuda.get_device_properties = lambda *_: MagicMock(multi_processor_count=4, major=9, minor=0)


def replace(package, **functions):
    """In every module of `package` that has imported one of these names."""
    for name, module in list(sys.modules.items()):
        if name.startswith(package):
            vars(module).update({key: value for key, value in functions.items() if key in vars(module)})
