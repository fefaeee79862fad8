"""How a checkpoint stores its weights, from `config.json` or the file that a quantiser left beside it."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from eplb.core import FormatError
from eplb.models._config import ModelConfig

_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude")
_ROUTED = re.compile(r"(?<!shared_)experts")
_OUTPUT = re.compile(r"\.o_proj")
_ATTENTION = re.compile(r"(?:attn|attention|mixer)(?:\.?\*|$)")
_PROJECTION = re.compile(r"(?:attn|attention|mixer)\.[qo]\w*_proj")


@dataclass(frozen=True)
class Bits:
    """Of the operands of a matrix product."""

    weights: int = 16
    activations: int = 16
    scales: float = 0.0  # further bits for each weight, where small groups of weights have a scale of their own
    integer: bool = False

    def __str__(self) -> str:
        return f"W{self.weights}A{self.activations}"

    @property
    def weight_bytes(self) -> float:
        return (self.weights + self.scales) / 8


@dataclass(frozen=True)
class Quantisation:
    experts: Bits = Bits()
    dense: Bits = Bits()
    kv_bits: int = 16
    block: int = 1  # weights along a row that share a scale, and so cannot be split between ranks


def read_quantisation(config: ModelConfig, dtype_bits: int) -> Quantisation:
    where, scheme = "quantization_config", config.values.get("quantization_config")
    # NVIDIA's Model Optimizer and Huawei's ModelSlim each write a file of their own.
    keys = scheme if isinstance(scheme, dict) else {}
    if not scheme or (keys.get("quant_method") == "modelopt" and not keys.keys() & {"quant_algo", "config_groups"}):
        if found := config.beside("hf_quant_config.json"):
            where, scheme = "hf_quant_config.json", found
        elif not scheme and (found := config.beside("quant_model_description.json")):
            where, scheme = "quant_model_description.json", {"quantized_layers": found}
    try:
        stored = _interpret(scheme.get("quantization", scheme)) if scheme else Quantisation(Bits(dtype_bits))
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise FormatError(
            f"{config.source}: {where} does not say how many bits a weight takes. "
            'In a copy of the config, set "quantization_config" to the bits, such as {"bits": 4}.'
        ) from error
    if config.values.get("expert_dtype") == "fp4" and stored.experts.weights > 4:
        return replace(stored, experts=Bits(4, 8, 0.25))
    return stored


def _interpret(scheme: dict[str, Any]) -> Quantisation:
    cache = scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme")
    kv_bits = 8 if cache and str(cache).lower() != "none" else 16
    group = max(_whole(scheme.get("group_size") or 0), 0)
    if layers := scheme.get("quantized_layers"):
        rest = Bits(8, 8) if scheme.get("quant_method") == "fp8" else Bits()
        return Quantisation(_commonest(layers, _ROUTED) or rest, _commonest(layers, _OUTPUT) or rest, kv_bits)
    if groups := scheme.get("config_groups"):
        narrowest = min(groups.values(), key=lambda entry: entry["weights"]["num_bits"])
        weights, inputs = narrowest["weights"], narrowest.get("input_activations") or {"num_bits": 16}
        group = max(_whole(weights.get("group_size") or 0), 0)
        integer = weights.get("type") == "int"
        scales = (16 if integer else 8) / group if group else 0
        bits = Bits(_whole(weights["num_bits"]), _whole(inputs["num_bits"]), scales, integer)
        block = weights.get("block_structure")
    else:
        if scheme.get("bits") or scheme.get("load_in_4bit") or scheme.get("load_in_8bit"):
            width = _whole(scheme.get("bits") or (4 if scheme.get("load_in_4bit") else 8))
            bits = Bits(width, 16, 16 / group if group else 0, integer=True)
        elif "global_quant_config" in scheme:  # AMD's Quark
            bits = _named(scheme["global_quant_config"]["weight"]["dtype"])
        elif scheme.get("quant_algo", "") is None:  # only the cache is quantised
            bits = Bits()
        else:
            bits = _named(scheme.get("quant_algo") or scheme["quant_method"])
        block = scheme.get("weight_block_size")
    size = _whole(block[0]) if isinstance(block, list) else group or 1
    if not (1 <= bits.weights <= 16 and 1 <= bits.activations <= 16 and size > 0):
        raise ValueError(bits)
    excluded = [str(name)[-200:] for key in _EXCLUSIONS for name in scheme.get(key) or ()]
    dense = bits
    # Without a list, checkpoints in fewer than 8 bits mostly leave all but the experts as they were.
    if any(map(_ATTENTION.search, excluded)) if excluded else bits.weights < 8:
        dense = Bits()
    elif bits.weights < 8 and (kept := {name.rsplit(".", 1)[-1] for name in excluded if _PROJECTION.search(name)}):
        # With only its output projection in 4 bits, attention averages about 8.
        dense = Bits() if any(map(_OUTPUT.match, (f".{name}" for name in kept))) else Bits(8, 8)
    return Quantisation(bits, dense, kv_bits, size)


def _commonest(layers: dict[str, Any], names: re.Pattern[str]) -> Bits | None:
    """Of a checkpoint that lists a method for each module."""
    methods = Counter(
        entry["quant_algo"] if isinstance(entry, dict) else entry
        for name, entry in layers.items()
        if names.search(name)
    )
    return _named(methods.most_common(1)[0][0]) if methods else None


def _named(method: str) -> Bits:
    name = method.lower()[:80]
    scales = 0.5 if "nvfp4" in name or "modelopt_fp4" in name else 0.25 if "fp4" in name else 0.0
    if both := re.search(r"w(\d+)a(?:fp)?(\d+)", name):
        return Bits(int(both[1]), int(both[2]), scales, integer="fp" not in name)
    if "fp4" in name:
        return Bits(4, 4 if scales == 0.5 else 8, scales)
    if "int4" in name:
        return Bits(4, 16, integer=True)
    if "fp8" in name or "int8" in name:
        return Bits(8, 8, integer="int8" in name)
    return {"float": Bits(), "bf16": Bits()}[name]


def _whole(value: Any) -> int:
    if type(value) not in (int, float) or not abs(value) <= 1 << 24 or value % 1:
        raise ValueError(value)
    return int(value)
