"""Small quantised checkpoints: their configurations, and experts whose every scale is their own."""

import zlib

import numpy as np
import torch

EXPERTS, HIDDEN, WIDTH = 8, 512, 256
START = np.array([[0, 1, 2, 3, 4], [5, 6, 7, 0, 1]])  # the engines' first layout, with two spare slots
MOVED = np.array([[0, 1, 7, 3, 4], [5, 6, 2, 0, 3]])
RANKS, SLOTS = START.shape


def _compressed(form, weights, activations=None):
    group = {"targets": ["Linear"], "weights": {"symmetric": True, **weights}, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"all": group}, "ignore": []}


def _modelopt(algorithm):
    inner = {"quant_algo": algorithm, "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": []}
    return {"quant_method": "modelopt_fp4" if algorithm == "NVFP4" else "modelopt", "quantization": inner}


_FP8, _INT8 = {"type": "float", "num_bits": 8}, {"type": "int", "num_bits": 8}
_FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_BY_TOKEN = {"strategy": "token", "dynamic": True}
FORMATS = {
    "bf16": None,
    "block FP8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "per-tensor FP8": {"quant_method": "fp8", "activation_scheme": "dynamic"},
    "static FP8": {"quant_method": "fp8", "activation_scheme": "static"},
    "ModelOpt FP8": _modelopt("FP8"),
    "per-channel FP8": _compressed("float-quantized", _FP8 | {"strategy": "channel"}, _FP8 | _BY_TOKEN),
    "ModelOpt NVFP4": _modelopt("NVFP4"),
    "compressed NVFP4": _compressed("nvfp4-pack-quantized", _FP4, _FP4 | {"dynamic": "local"}),
    "MXFP8": {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
    "MXFP4": {"quant_method": "mxfp4"},
    "compressed INT8": _compressed("int-quantized", _INT8 | {"strategy": "channel"}, _INT8 | _BY_TOKEN),
    "W8A8 INT8": {"quant_method": "w8a8_int8"},
    "experts INT8": {"quant_method": "experts_int8"},
    "compressed INT4": _compressed(
        "pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    ),
    "AWQ INT4": {"quant_method": "awq_marlin", "bits": 4, "group_size": 128, "zero_point": True},
    "GPTQ INT4": {"quant_method": "gptq_marlin", "bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "W4A8": {"quant_method": "w4afp8"},
}


def _write(row, name, expert):
    random = torch.Generator().manual_seed(zlib.crc32(f"{name} {expert}".encode()))
    if row.numel() <= 2:  # gate and up share a scale. The extremes belong to experts with no replica
        row.fill_({2: 2.0, 6: 0.25}.get(expert, 0.5 + float(torch.rand((), generator=random))))
    elif row.is_floating_point():
        row.copy_(torch.rand(row.shape, generator=random) + 0.5)
    elif row.dtype == torch.uint8 and "scale" in name:  # powers of two
        row.copy_(torch.randint(120, 130, row.shape, generator=random))
    else:
        row.copy_(torch.randint(torch.iinfo(row.dtype).max, row.shape, generator=random))


def load(experts, layout, rank, *, spare_slots=True):
    """What a loader does. Without `spare_slots` it leaves other matrices in the replicas after the first."""
    first = np.unique(layout, return_index=True)[1]
    for name, parameter in list(experts.named_parameters()):
        if parameter.is_meta:  # it is quantised as it is loaded
            setattr(experts, name, parameter := torch.nn.Parameter(torch.empty_like(parameter, device="cpu"), False))
        rows = parameter.data
        if name == "w13_weight_scale_2" and rows.shape == (2, SLOTS):  # vLLM's MegaMoE
            rows = rows.T
        if not rows.ndim or not rows.numel():
            continue
        if len(rows) in (layout.size, EXPERTS):  # every rank has all of these
            for row, expert in zip(rows, layout.ravel() if len(rows) == layout.size else range(EXPERTS), strict=True):
                _write(row, name, expert)
            continue
        for slot, row in enumerate(rows):
            expert = layout[rank, slot] if slot < SLOTS else "shared"
            is_left_out = not spare_slots and slot < SLOTS and rank * SLOTS + slot not in first and row.numel() > 2
            _write(row, name, "none" if is_left_out else expert)
