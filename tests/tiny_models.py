"""Random transformers models of each supported type, small enough to build in milliseconds."""

import torch
import transformers

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE_TYPES = {
    "granitemoe": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 8},
    "olmoe": {"num_experts": 8},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 16,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
}


def tiny_model(kind, **changes):
    return random_model(transformers.AutoConfig.for_model(kind, **_COMMON | MOE_TYPES.get(kind, {}) | changes))


def random_model(config):
    torch.manual_seed(0)
    # A vision model is saved whole, as on the hub, also where its text part can be loaded alone.
    vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    model = auto.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Biases and some routers start as zeros, which would hide a mix-up.
            if not parameter.any() or name.endswith("_bias"):
                parameter.normal_(std=0.2)
    return model


def save_with_tokenizer(kind, folder):
    """The tokenizer knows the words w3 to w63."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    tiny_model(kind).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(64)}, unk_token="w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)
    return folder
