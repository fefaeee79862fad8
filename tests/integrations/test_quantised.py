"""Quantised checkpoints, as their publishers store them."""

import json
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from thread_ranks import on_ranks, random_layout
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM, Mxfp4Config
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from eplb import EplbError
from eplb.integrations.transformers import _checkpoint, load
from eplb.worker import attach, parse_module

BLOCK, TOKENS = 8, torch.arange(3, 23)[None]


def rewrite(folder, tensors, quantisation):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


def expand(weight, scales):
    return weight.float() * scales.repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)


@pytest.fixture
def fp8_logits(tmp_path):
    """Saves a block-scaled checkpoint with a tensor for each expert, as Qwen and DeepSeek do."""
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    plain, stored = load_file(tmp_path / "model.safetensors"), {}
    for key, weight in plain.items():
        if key.endswith("_proj.weight"):
            scales = weight.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).abs().amax((1, 3)) / 448
            stored[key] = (weight / expand(torch.ones_like(weight), scales)).to(torch.float8_e4m3fn)
            stored[f"{key}_scale_inv"], plain[key] = scales, expand(stored[key], scales)
    save_file(plain, tmp_path / "model.safetensors", {"format": "pt"})
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits
    rewrite(tmp_path, plain | stored, {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]})
    return logits


def check_on_two_ranks(folder, expected, prepare=lambda model: None):
    """Returns the dtypes of what moves with an expert."""
    one_at_a_time = threading.Lock()

    def body(group):
        with one_at_a_time:  # transformers patches torch globally while it loads
            model = load(str(folder), group=group, dtype=torch.float32)
        prepare(model)
        dispatchers = parse_module(model)[0]
        with attach(model, group=group, layout=random_layout((len(dispatchers), 2, 5), 8, seed=1), replicas="refuse"):
            torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=0)
        return {name: tensor.dtype for name, tensor in dispatchers[0].weights.items()}

    return on_ranks(2, body)[0]


def test_fp8_is_widened_on_a_device_without_its_kernels(fp8_logits, tmp_path):
    assert set(check_on_two_ranks(tmp_path, fp8_logits).values()) == {torch.float32}


def test_fp8_experts_move_with_their_scales_where_they_stay_quantised(fp8_logits, tmp_path, monkeypatch):
    def as_on_a_gpu(quantiser, *_, **__):
        quantiser.quantization_config.dequantize = False

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", as_on_a_gpu)
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", lambda rows, w, scales, *_, **__: rows @ expand(w, scales).T)
    with torch.no_grad():
        dtypes = check_on_two_ranks(tmp_path, fp8_logits.detach(), prepare=eager_without_gradients)
    assert dtypes == {
        **dict.fromkeys(("gate_up_proj", "down_proj"), torch.float8_e4m3fn),
        **dict.fromkeys(("gate_up_proj_scale_inv", "down_proj_scale_inv"), torch.float32),
    }


def eager_without_gradients(model):
    model.config._experts_implementation = "eager"
    model.requires_grad_(False)


def test_only_this_ranks_experts_are_read(fp8_logits, tmp_path, monkeypatch):
    read, open_all = set(), _checkpoint._stored_tensors

    class Watched:
        def __init__(self, key, stored):
            self.key, self.stored, self.get_shape, self.get_dtype = key, stored, stored.get_shape, stored.get_dtype

        def __getitem__(self, index):
            read.add(self.key)
            return self.stored[index]

    monkeypatch.setattr(_checkpoint, "_stored_tensors", lambda f: {k: Watched(k, v) for k, v in open_all(f).items()})
    _, model = on_ranks(2, lambda group: group.rank() and load(str(tmp_path), group=group))
    experts = {int(key.split(".")[5]) for key in read if ".experts." in key}
    assert experts == set(parse_module(model)[0][0].layout[1]) != set(range(8))


def test_mxfp4_is_widened(tmp_path):
    tiny_model("gpt_oss", intermediate_size=32).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, columns, rows = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(122, 125, (experts, rows, columns // 32), dtype=torch.uint8)
    rewrite(tmp_path, tensors, {"quant_method": "mxfp4"})
    whole = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=Mxfp4Config(dequantize=True))
    check_on_two_ranks(tmp_path, whole.float()(TOKENS).logits)


def test_another_quantisation_is_refused_by_name(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    rewrite(tmp_path, {}, {"quant_method": "awq"})
    with pytest.raises(EplbError, match="quantised with awq"):
        load(str(tmp_path))
