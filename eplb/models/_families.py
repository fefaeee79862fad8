"""Each model family as a list of layer kinds. A new family is one function here and an entry in `FAMILIES`."""

from collections.abc import Callable
from functools import partial

from eplb.models import _mixers as kinds
from eplb.models._config import ModelConfig
from eplb.models._mixers import Mixer

Layers = list[Mixer | None]  # None for a layer that is only an MLP


def _grouped(config: ModelConfig, layers: int, gated: bool = False) -> Layers:
    window = 0 if config.values.get("use_sliding_window") is False else config.count("sliding_window")
    full, sliding = kinds.grouped(config, gated=gated), kinds.grouped(config, window, gated)
    types = config.sequence("layer_types", length=layers) or ["sliding_attention"] * layers
    return _choose(config, types, full_attention=full, sliding_attention=sliding)


def _latent(config: ModelConfig, layers: int) -> Layers:
    plain = kinds.latent(config)
    if not config.count("index_topk"):
        return [plain] * layers
    every, skipped = config.count("index_topk_freq") or 1, config.number("index_skip_topk_offset", default=2, least=0)
    pattern = config.sequence("indexer_types", "index_topk_pattern", length=layers) or [
        "S" if max(i - skipped + 1, 0) % every else "F" for i in range(layers)
    ]
    own, shared = kinds.indexed(plain, config), kinds.indexed(plain, config, shared=True)
    return _choose(config, pattern, F=own, full=own, S=shared, shared=shared)


def _deepseek_v4(config: ModelConfig, layers: int) -> Layers:
    sliding, sparse, heavy = (kinds.compressed(config, stride) for stride in (0, 4, 128))
    return _choose(
        config,
        config.sequence("compress_ratios", "layer_types", length=layers),
        **{"0": sliding, "4": sparse, "128": heavy},
        sliding_attention=sliding,
        compressed_sparse_attention=sparse,
        heavily_compressed_attention=heavy,
    )


def _qwen3_next(config: ModelConfig, layers: int) -> Layers:
    period = config.number("full_attention_interval", default=4)
    return _hybrid(config, layers, period, kinds.grouped(config, gated=True), kinds.gated_delta(config))


def _kimi_linear(config: ModelConfig, layers: int) -> Layers:
    part = config.part("linear_attn_config")
    full, linear = kinds.latent(config), kinds.delta(part, full_gates=part.flag("use_full_rank_gate"))
    if numbers := set(part.sequence("full_attn_layers")):  # counted from 1
        return [full if i + 1 in numbers else linear for i in range(layers)]
    return _hybrid(config, layers, 4, full, linear)


def _ling(config: ModelConfig, layers: int) -> Layers:
    full = kinds.latent(config) if config.has("kv_lora_rank") else kinds.grouped(config)
    if config.has("short_conv_kernel_size"):
        sizes = config.updated({"linear_head_dim": config.number("linear_head_dim", "head_dim")})
        linear = kinds.delta(sizes, full_gates=2)
    else:
        linear = kinds.lightning(config)
    return _hybrid(config, layers, config.number("layer_group_size", default=1), full, linear)


def _minimax_m3(config: ModelConfig, layers: int) -> Layers:
    part, full = config.part("sparse_attention_config"), kinds.grouped(config)
    sparse = kinds.block_indexed(full, part)
    types = part.sequence("sparse_attention_freq", "layer_types", length=layers)
    return _choose(config, types, **{"0": full, "1": sparse}, full_attention=full, indexed_attention=sparse)


def _llama4(config: ModelConfig, layers: int) -> Layers:
    # A layer with rotary positions attends within a chunk; an engine keeps a whole chunk of cache for it.
    full, chunked = kinds.grouped(config), kinds.grouped(config, config.count("attention_chunk_size"))
    period = config.number("no_rope_layer_interval", default=4)
    rotary = config.sequence("no_rope_layers", length=layers) or [(i + 1) % period for i in range(layers)]
    return [chunked if used else full for used in rotary]


def _gemma4(config: ModelConfig, layers: int) -> Layers:
    shared = config.flag("attention_k_eq_v")
    wide = {"head_dim": config.number("global_head_dim", default=512)}
    if shared:
        wide["num_key_value_heads"] = config.number("num_global_key_value_heads", "num_key_value_heads")
    if isinstance(per_layer := config.values.get("per_layer_config"), dict) and per_layer:  # as transformers saves it
        wide = next((entry for entry in per_layer.values() if isinstance(entry, dict)), wide)
    return _choose(
        config,
        config.sequence("layer_types", length=layers),
        full_attention=kinds.grouped(config.updated(wide), shared_kv=shared),
        sliding_attention=kinds.grouped(config, config.number("sliding_window")),
    )


def _mimo_v2(config: ModelConfig, layers: int) -> Layers:
    own = {key.removeprefix("swa_"): value for key, value in config.values.items() if key.startswith("swa_")}
    own.setdefault("num_key_value_heads", 2 * config.number("num_key_value_heads"))
    full, sliding = kinds.grouped(config), kinds.grouped(config.updated(own), config.number("sliding_window"))
    types = config.sequence("hybrid_layer_pattern", "layer_types", length=layers)
    return _choose(config, types, **{"0": full, "1": sliding}, full_attention=full, sliding_attention=sliding)


def _nemotron_h(config: ModelConfig, layers: int) -> Layers:
    return _choose(
        config,
        config.sequence("hybrid_override_pattern", "layers_block_type", length=layers),
        **dict.fromkeys(("M", "mamba", "linear_attention"), kinds.mamba(config)),
        **dict.fromkeys(("*", "attention", "full_attention"), kinds.grouped(config)),
        **dict.fromkeys(("E", "moe", "-", "mlp")),
    )


def _hybrid(config: ModelConfig, layers: int, period: int, full: Mixer, linear: Mixer) -> Layers:
    if types := config.sequence("layer_types", length=layers):
        return _choose(config, types, full_attention=full, linear_attention=linear)
    return [linear if (i + 1) % period else full for i in range(layers)]


def _choose(config: ModelConfig, types: list[object], **known: Mixer | None) -> Layers:
    if unknown := [name for name in types or [None] if str(name) not in known]:
        listing = config.updated({"a layer's kind": unknown[0]})
        raise listing.wrong("a layer's kind", f"a list such as layer_types, with one of {', '.join(known)} for each")
    return [known[str(name)] for name in types]


_PLAIN = (
    "dots1", "ernie4_5_moe", "exaone_moe", "flex_olmo", "glm4_moe", "glm4v_moe", "gpt_oss", "granitemoe",
    "granitemoeshared", "hy_v3", "minimax_m2", "mixtral", "olmoe", "phimoe", "qwen2_moe", "qwen3_moe", "solar_open",
)  # fmt: skip
_LATENT = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2", "mistral4")

FAMILIES: dict[str, Callable[[ModelConfig, int], Layers]] = {
    **dict.fromkeys(_PLAIN, _grouped),
    **dict.fromkeys(_LATENT, _latent),
    **dict.fromkeys(("bailing_hybrid", "bailing_moe", "bailing_moe_linear"), _ling),
    **dict.fromkeys(("deepseek_v4", "deepseek_ref"), _deepseek_v4),
    **dict.fromkeys(("mimo_v2", "mimo_v2_flash"), _mimo_v2),
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe"), _qwen3_next),
    "afmoe": partial(_grouped, gated=True),
    "gemma4": _gemma4,
    "kimi_linear": _kimi_linear,
    "llama4": _llama4,
    "minimax_m3": _minimax_m3,
    "nemotron_h": _nemotron_h,
}
