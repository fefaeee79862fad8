"""A pretrained model inside vLLM. `make test-granite` downloads it first."""

import json

import pytest
import torch
from engines.operating import Operator
from engines.servers import eplb_flags

pytestmark = [pytest.mark.servers, pytest.mark.model, pytest.mark.timeout(3600)]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = [
    "The three largest rivers of Europe are",
    "def fibonacci(n):",
    "Pour faire une bonne soupe, il faut",
    "The derivative of x squared plus three x is",
]


def test_granite_gives_transformers_greedy_text_while_experts_move(start, tmp_path):
    from engines.checkpoints import greedy
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path / "granite"
    folder.mkdir()
    for file in type(folder)(snapshot_download(GRANITE, local_files_only=True, allow_patterns="*.json")).iterdir():
        (folder / file.name).symlink_to(file)
    prompts = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = [greedy(model, torch.tensor([prompt]), 12)[0] for prompt in prompts]
    (folder / "reference.json").write_text(json.dumps({"prompts": prompts, "tokens": tokens}))
    del model
    # vLLM's own Granite has no movable experts.
    flags = ["-tp", "2", "--model-impl", "transformers", *eplb_flags("vllm", 2)]
    Operator(start("vllm", folder, flags, EPLB_PLUGIN="runtime", EPLB_INTERVAL=8)).serve_until_experts_move()
