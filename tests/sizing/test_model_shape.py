import pytest
from model_configs import DEEPSEEK_V3, QWEN3_30B, QWEN3_235B, write_config

from eplb import EplbError
from eplb.core._model import ARCHITECTURES, read_model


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
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file: {("some/model", file): path}[name, file])
    assert read_model(tmp_path).expert_bytes == read_model("some/model").expert_bytes == 44_040_192
    with pytest.raises(EplbError, match="the hub gave no config"):
        read_model("other/model")


@pytest.mark.parametrize(
    ("scheme", "bits"),
    [
        (None, 16),
        ({"quant_method": "awq", "bits": 4}, 4),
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


@pytest.mark.slow
@pytest.mark.parametrize("architecture", sorted(set(ARCHITECTURES) - {"kimi_k2"}))  # transformers has no Kimi K2
def test_parameter_counts_match_transformers(tmp_path, architecture):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    # These two have no defaults for their experts.
    missing = {"n_routed_experts": 64, "num_experts_per_tok": 6, "n_shared_experts": 2}
    config = AutoConfig.for_model(architecture, **(missing if architecture in ("deepseek_v2", "dots1") else {}))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(config)
    assert read_model(tmp_path).parameters == pytest.approx(built.num_parameters(), rel=1e-3)
