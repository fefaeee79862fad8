import json

import pytest
from model_configs import DEEPSEEK_V3, QWEN3_30B, QWEN3_235B, write_config

from eplb import EplbError
from eplb.models import read_experts
from eplb.models._model import ARCHITECTURES, read_model


@pytest.mark.parametrize(
    ("config", "billions", "active", "per_expert", "kv_bytes", "moe_layers"),
    [
        (DEEPSEEK_V3, 671, 37, 44_040_192, 70_272, 58),
        (QWEN3_235B, 235, 22, 18_874_368, 192_512, 94),
        (QWEN3_30B, 30, 3, 4_718_592, 98_304, 48),
    ],
)
def test_counts_match_the_published_shapes(tmp_path, config, billions, active, per_expert, kv_bytes, moe_layers):
    model = read_model(write_config(tmp_path, config))
    assert (model.parameters // 10**9, model.active_parameters // 10**9) == (billions, active)
    assert (model.expert_parameters, model.kv_bytes_per_token, model.moe_layers) == (per_expert, kv_bytes, moe_layers)


def test_a_folder_and_a_hub_id_give_the_shape_of_their_config(tmp_path, monkeypatch):
    path = write_config(tmp_path, DEEPSEEK_V3)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *asked: {("some/model", "config.json"): path}[asked])
    assert read_model(tmp_path).expert_bytes == read_model("some/model").expert_bytes == 44_040_192
    with pytest.raises(EplbError, match="the hub gave no config"):
        read_model("other/model")


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        (None, 16),
        ({"quant_method": "awq", "bits": 4}, 4),
        ({"quant_method": "fp8", "weight_block_size": [128.0, 128.0]}, 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}}}, 8),
    ],
)
def test_expert_bytes_follow_the_checkpoints_quantisation(tmp_path, scheme, bits):
    model = read_model(write_config(tmp_path, QWEN3_30B, quantization_config=scheme))
    assert model.expert_bytes == 4_718_592 * bits // 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "unknown architecture 'llama'.*deepseek_v3.*qwen3_moe"),
        ({"model_type": None}, "lacks the key model_type"),
        ({"kv_lora_rank": None}, "lacks the key kv_lora_rank"),
        ({"n_routed_experts": None}, "n_routed_experts or num_experts"),
        ({"moe_intermediate_size": None}, "lacks the key moe_intermediate_size"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"hidden_size": float("nan")}, "hidden_size is nan"),
        ({"num_experts_per_tok": 300}, "not a possible model"),
        ({"quantization_config": {"quant_method": "new"}}, "how many bits"),
    ],
)
def test_a_bad_config_names_the_key_and_the_choices(tmp_path, changes, message):
    with pytest.raises(EplbError, match=message):
        read_model(write_config(tmp_path, DEEPSEEK_V3, **changes))


@pytest.mark.parametrize(("content", "message"), [(None, "cannot read"), (b"\xff{", "not JSON"), (b"[]", "no JSON")])
def test_a_file_that_is_no_config_is_refused(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(EplbError, match=message):
        read_model(tmp_path)


NVFP4 = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("hf_quant_config.json", {"quantization": NVFP4}, "W4A4 W16A16 8"),
        ("hf_quant_config.json", {"quantization": NVFP4 | {"exclude_modules": ["lm_head"]}}, "W4A4 W4A4 8"),
        ("hf_quant_config.json", {"quantization": NVFP4 | {"exclude_modules": ["*.self_attn*"]}}, "W4A4 W16A16 8"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "W4A8 W16A16 16"),
        (
            "hf_quant_config.json",
            {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}},
            "W16A16 W16A16 8",
        ),
        (
            "hf_quant_config.json",
            {"quantized_layers": {"0.mlp.experts": {"quant_algo": "NVFP4"}, "0.attn.o_proj": {"quant_algo": "FP8"}}},
            "W4A4 W8A8 16",
        ),
        ("quant_model_description.json", {"0.mlp.experts.0.up_proj.weight": "W8A8_DYNAMIC"}, "W8A8 W16A16 16"),
    ],
)
def test_a_quantisers_own_file_is_read_from_a_folder_and_from_the_hub(tmp_path, monkeypatch, name, content, expected):
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download(model, file):
        if not (tmp_path / file).exists():
            raise LocalEntryNotFoundError(file)
        return tmp_path / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    write_config(tmp_path, QWEN3_30B)
    assert read_model("some/model").weight_bits == 16
    (tmp_path / name).write_text(json.dumps(content))
    for source in (tmp_path, tmp_path / "config.json", "some/model"):
        stored = read_model(source).stored
        assert f"{stored.experts} {stored.dense} {stored.kv_bits}" == expected


SPARSE = DEEPSEEK_V3 | {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
GLM5 = SPARSE | {"model_type": "glm_moe_dsa", "num_hidden_layers": 78}


@pytest.mark.parametrize(
    ("config", "bits", "scaled", "reported"),
    [
        (GLM5, 16, False, 100_152),
        (GLM5 | {"index_topk_freq": 4, "index_skip_topk_offset": 3}, 8, False, 47_702),
        (SPARSE, 8, True, 48_072),
    ],
)
def test_sparse_attention_caches_what_engines_report(tmp_path, config, bits, scaled, reported):
    assert read_model(write_config(tmp_path, config)).kv_bytes(bits, scaled) == pytest.approx(reported, rel=1e-4)


def test_linear_attention_keeps_a_state_and_no_cache(tmp_path):
    linear = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
    model = read_model(write_config(tmp_path, QWEN3_30B | linear, model_type="qwen3_next", linear_value_head_dim=128))
    state = model.mixers[0]
    assert (list(model.kinds.values()), model.kv_bytes_per_token) == ([36, 12], 98_304 // 4)
    assert state.request_bytes(10, 16) == state.request_bytes(10**6, 16) == 4 * 32 * 128 * 128 + 2 * 3 * 8192


@pytest.mark.parametrize(
    ("keys", "ids"),
    [
        ({"num_hash_layers": 1}, (0, 1, 2, 3)),
        ({"moe_layer_freq": [0, 1, 0, 1]}, (1, 3)),
        ({"interleave_moe_layer_step": 2}, (1, 3)),
        ({"expert_layer_period": 3, "expert_layer_offset": 0}, (0, 3)),
        ({"moe_layers_enum": "2,3"}, (2, 3)),
        ({"moe_layer_start_index": 1, "moe_layer_end_index": 2}, (1, 2)),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "ME*E"}, (1, 3)),
    ],
)
def test_the_experts_of_any_family_are_read_without_its_attention(tmp_path, keys, ids):
    config = {"model_type": "new", "num_hidden_layers": 4, "num_experts": 8, "moe_topk": [2] * 4, "num_mtp_layers": 1}
    model = read_experts(write_config(tmp_path, {"text_config": config | keys}))
    assert (model.moe_layer_ids, model.draft_layer_ids, model.top_k, model.expert_bytes) == (ids, (4,), 2, 0)


@pytest.mark.parametrize(
    "changes",
    [
        {"layer_types": ["new_attention"] * 48},
        {"layer_types": ["full_attention"]},
        {"mlp_only_layers": [[1]]},
        {"model_type": "x" * 10**6},
        {"hidden_size": [1] * 10**5 + [2]},
        {"num_hidden_layers": 10**6},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": []}},
        {"quantization_config": {"config_groups": {"a": {"weights": {"num_bits": 10**400}}}}},
        {"quantization_config": [1]},
    ],
)
def test_an_odd_config_gets_a_short_refusal(tmp_path, changes):
    with pytest.raises(EplbError) as refusal:
        read_model(write_config(tmp_path, QWEN3_30B, **changes))
    assert len(str(refusal.value)) < 1000


EXPERTS = {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2}
GEMMA = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
NO_DEFAULTS = {"deepseek_v2": EXPERTS, "dots1": EXPERTS, "gemma4": GEMMA | {"hidden_size_per_layer_input": 0}}
TEXT_TYPES = {name: f"{name}_text" for name in ("gemma4", "llama4", "qwen3_5_moe")} | {
    "minimax_m3": "minimax_m3_vl_text"
}
NOT_IN_TRANSFORMERS = {
    "bailing_moe",
    "bailing_moe_linear",
    "deepseek_ref",
    "glm4v_moe",
    "kimi_k2",
    "mimo_v2",
    "mistral4",
}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - NOT_IN_TRANSFORMERS))
def test_parameter_counts_match_transformers(tmp_path, architecture):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(TEXT_TYPES.get(architecture, architecture), **NO_DEFAULTS.get(architecture, {}))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config)
    assert read_model(tmp_path).parameters == pytest.approx(built.num_parameters(), rel=1e-3)
