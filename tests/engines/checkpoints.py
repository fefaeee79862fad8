"""Tiny random MoE checkpoints, each with prompts and the tokens that transformers gives for them."""

import json
from pathlib import Path

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS, HIDDEN, LAYERS, EXPERTS, TOP_K = 512, 128, 4, 32, 4
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 8, 16, 16
_COMMON = {
    **{"vocab_size": WORDS, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": 4},
    **{"max_position_embeddings": 512, "initializer_range": 0.1, "tie_word_embeddings": False},
    **{"bos_token_id": 0, "eos_token_id": 1, "num_experts_per_tok": TOP_K, "intermediate_size": 128},
}
_LARGEST = {"w8a8": 127, "w4a8": 7}
_GROUPED = {"n_routed_experts": EXPERTS, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}


def _config(kind, width):
    common = _COMMON | {"moe_intermediate_size": width}
    if kind in ("qwen3", "stacked", *_LARGEST):
        return tf.Qwen3MoeConfig(**common, num_key_value_heads=2, head_dim=32, num_experts=EXPERTS, norm_topk_prob=True)
    if kind == "glm-mtp":
        return tf.Glm4MoeConfig(**common, **_GROUPED, num_key_value_heads=2, head_dim=64)
    if kind == "granite":
        return tf.GraniteMoeConfig(**_COMMON, num_key_value_heads=2, num_local_experts=EXPERTS)
    latent = {"q_lora_rank": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
    yarn |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    return tf.DeepseekV3Config(**common, **_GROUPED, **latent, **routing, num_key_value_heads=4, rope_parameters=yarn)


def _add_draft_layer(folder):
    """A copy of the last layer, for multi-token prediction. Greedy tokens do not depend on the draft."""
    weights, last, draft = load_file(folder / "model.safetensors"), f"layers.{LAYERS - 1}.", f"layers.{LAYERS}."
    own = {f"{norm}.weight": torch.ones(HIDDEN) for norm in ("enorm", "hnorm", "shared_head.norm")}
    own |= {"eh_proj.weight": torch.eye(HIDDEN, 2 * HIDDEN), "shared_head.head.weight": weights["lm_head.weight"]}
    own |= {"embed_tokens.weight": weights["model.embed_tokens.weight"]}
    added = {name.replace(last, draft): tensor for name, tensor in weights.items() if last in name}
    added |= {f"model.{draft}{name}": tensor for name, tensor in own.items()}
    added = {name: tensor.clone() for name, tensor in added.items()}
    save_file(weights | added, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def _quantise(weight, kind):
    """Whole numbers, and a scale for each output."""
    scale = weight.abs().amax(-1, keepdim=True) / _LARGEST[kind]
    return (weight / scale).round(), scale


def _save_as_modelslim(folder, kind):
    """Ascend's format, for experts whose values are on its grid already."""
    weights, kinds = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        parts = {name: weight}
        if quantised := ".experts." in name:
            whole, scale = _quantise(weight, kind)
            parts = {name: whole.to(torch.int8), f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}
            if kind == "w4a8":
                pieces = 16 if "down_proj" in name else 1
                parts[name.replace("weight", "scale_bias")] = (8 * weight.sum(1, keepdim=True) / pieces).repeat(
                    1, pieces
                )
                parts[name] = parts[name][::2] & 15 | parts[name][1::2] << 4
        weights |= parts
        kinds |= dict.fromkeys(parts, f"{kind.upper()}_DYNAMIC" if quantised else "FLOAT")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "quant_model_description.json").write_text(json.dumps(kinds | {"version": "1.0.0", "group_size": 0}))


@torch.no_grad()
def greedy(model, prompts, new_tokens):
    tokens = prompts
    for _ in range(new_tokens):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], 1)
    return tokens[:, -new_tokens:].tolist()


def make(kind, folder, seed=0, width=64):
    """Kinds: qwen3; stacked, with all experts in one tensor; glm-mtp and deepseek, with a dense layer; granite;
    and w8a8 and w4a8, for vllm-ascend.
    """
    folder = Path(folder)
    torch.manual_seed(seed)
    tf.logging.disable_progress_bar()
    model = tf.AutoModelForCausalLM.from_config(_config(kind, width), dtype=torch.float32).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("mlp.gate.weight"):  # long rows win more often, so the first experts are hot
                weight.normal_(0, 0.1).mul_(torch.linspace(1.6, 0.4, len(weight))[:, None])
            elif kind in _LARGEST and ".experts." in name:
                weight.copy_(torch.mul(*_quantise(weight, kind)))
    model.save_pretrained(folder, save_original_format=kind != "stacked")
    if kind == "glm-mtp":
        _add_draft_layer(folder)
    elif kind in _LARGEST:
        _save_as_modelslim(folder, kind)
    words = Tokenizer(models.WordLevel({f"t{index}": index for index in range(WORDS)}, unk_token="t2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"bos_token": "t0", "eos_token": "t1", "unk_token": "t2"}
    tf.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    prompts = torch.randint(3, WORDS, (PROMPTS, PROMPT_TOKENS))
    reference = {"prompts": prompts.tolist(), "tokens": greedy(model, prompts, NEW_TOKENS)}
    (folder / "reference.json").write_text(json.dumps(reference))
    return folder
