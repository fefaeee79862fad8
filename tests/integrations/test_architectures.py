"""Every MoE architecture of the installed transformers, through both entry points."""

import copy
import re
import threading
from pathlib import Path

import pytest
import torch
from moe_architectures import moe_architectures, small_model
from thread_ranks import on_ranks, random_layout
from transformers import GenerationMixin

from eplb import EplbError
from eplb.integrations.transformers import load, parallelize
from eplb.worker import attach, parse_module

MANUAL = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
REFUSED = {
    kind: re.findall(r"`(\w+)`", entries)
    for kinds, entries in re.findall(r"^\| ([a-z0-9_, ]+) \| ((?:`load`|`parallelize`).*?) \|", MANUAL, re.M)
    for kind in kinds.split(", ")
}
# They store or call their experts otherwise than the six of test_transformers.py.
QUICK = {"llama4_text", "dbrx", "ergo"}
KINDS = [pytest.param(kind, marks=[] if kind in QUICK else pytest.mark.slow) for kind in moe_architectures()]


def scores(model, rank):
    """The ranks differ in the length of the prompt and of the answer."""
    if not isinstance(model, GenerationMixin):  # a diffusion model, which has only plain calls
        return model(input_ids=torch.arange(3, 7 + rank)[None], decoder_input_ids=torch.arange(4)[None]).logits.detach()
    prompt, length = torch.arange(3, 7 + rank)[None], 1 + 2 * rank
    options = {"max_new_tokens": length, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
    return torch.cat(
        model.generate(input_ids=prompt, output_logits=True, return_dict_in_generate=True, **options).logits
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_architecture_gives_the_whole_models_logits_or_is_refused_as_the_manual_says(kind, tmp_path):
    whole, one_at_a_time = small_model(kind), threading.Lock()
    whole.save_pretrained(tmp_path)
    entries = {
        "load": lambda group: load(str(tmp_path), group=group),
        "parallelize": lambda group: parallelize(copy.deepcopy(whole), group=group),
    }
    for name in REFUSED.get(kind, []):
        with pytest.raises(EplbError, match=r"no MoE layers that eplb can shard|call parallelize"):
            entries.pop(name)(None)
    expected = [scores(whole, rank) for rank in range(2)] if entries else []

    def body(group):
        for entry in entries.values():
            with one_at_a_time:  # transformers patches torch globally while it loads
                model = entry(group)
            dispatchers = parse_module(model)[0]
            layout = random_layout((len(dispatchers), 2, 4), 6, seed=1)
            with attach(model, group=group, layout=layout, replicas="refuse") as balancer:
                torch.testing.assert_close(scores(model, group.rank()), expected[group.rank()], atol=1e-3, rtol=1e-3)
                assert balancer.status()["steps"] == 3 * isinstance(model, GenerationMixin)

    on_ranks(2, body)
