"""Every MoE architecture of the installed transformers, cut down from its default config to a few kilobytes."""

import re
from pathlib import Path

import transformers
from tiny_models import random_model
from transformers.models.auto import configuration_auto, modeling_auto

_SIZES = {
    r"vocab_size(_per_layer_input)?": 64,
    r"unpadded_vocab_size": 60,
    r"n_mel_bins": 4,
    r"(out_|text_|moe_)?hidden_size|d_model|embed_dim": 32,
    r".*(intermediate_size|ffn_hidden_size|ffn_dim).*": 16,
    r"num_hidden_layers|num_layers|n_layers|depth": 4,
    r"(num|encoder|swa_num)_attention_heads|(swa_)?num_key_value_heads|(kv_)?n_heads|(linear_)?num_heads": 4,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts": 6,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|topk_group|num_expert_group|first_k_dense_replace": 1,
    r"(q|kv|o)_lora_rank|hidden_size_per_layer_input": 16,
    r"initializer_range": 0.2,
    r"pad_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
}
# What the rules above cannot guess.
_HYBRID = ["linear_attention", "full_attention"] * 2
_SPARSE = ["dense", "sparse", "sparse", "sparse"]
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 16}
_SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2, "layer_types": _HYBRID},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"mlp_layer_types": _SPARSE, "mlp_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"adapter_in_dim": 32, "adapter_out_dim": 32, "adapter_input_size": 32},
    "ernie4_5_vl_moe": {"moe_intermediate_size": [16, 16], "hidden_size": 512, "spatial_merge_size": 1},
    "doge": {"is_moe": True, "num_experts": 16},
    "gemma4": {"enable_moe_block": True},
    "glm4v_moe": {"hidden_size": 512},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 16, "layer_types": _HYBRID},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": _HYBRID},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "muse_spark": {"projector_hidden_size": 32, "hidden_sizes": [8] * 4},
    "qwen4_exp": {**_INDEXER, "indexer_compress_ratio": 2},
    "step3p7": {"sliding_window": 16},
    "zaya": {"num_experts_per_tok": 1},
}

# Settings that a checkpoint's config has, but the default one lacks.
_UNLISTED = {"qwen3_omni_moe_thinker": {"vision_start_token_id": 60}}


def moe_architectures():
    """The model types that generate text, and whose source has experts."""
    found = []
    for kind in {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }:
        module = configuration_auto.model_type_to_module_name(kind)
        source = Path(transformers.__file__).parent / "models" / module / f"modeling_{module}.py"
        if source.exists() and re.search(r"^class \w+(Experts|MoE|Moe|SparseMoeBlock)\(", source.read_text(), re.M):
            found.append(kind)
    return sorted(found)


def _small(config, special):
    fields, layers = {}, getattr(config, "num_hidden_layers", None)
    for name, value in config.to_dict().items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), None)
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            fields[name] = _small(part, special) | special.get(name, {})
        elif name == "per_layer_config":  # worked out from the rest
            continue
        elif name in special:
            fields[name] = special[name]
        elif isinstance(value, list) and len(value) == layers:
            fields[name] = [size] * 4 if size else value[:4]
        elif size is not None and (value is None or value) and not (value is None and "rank" in name):
            fields[name] = size
    if config.model_type == "dots3_note_text":  # its sliding layers have sizes of their own, which it does not list
        fields |= {
            "swa_num_attention_heads": 4,
            "swa_num_key_value_heads": 4,
            "swa_q_lora_rank": 16,
            "swa_kv_lora_rank": 16,
        }
    return fields


def small_config(kind):
    fields = _small(transformers.AutoConfig.for_model(kind), _SPECIAL.get(kind.removesuffix("_text"), {}))
    return transformers.AutoConfig.for_model(kind, **fields | _UNLISTED.get(kind, {}))


def small_model(kind):
    return random_model(small_config(kind))
