"""`eplb run --elastic`."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch
from tiny_models import save_with_tokenizer


def next_group(run):
    """The processes of the next group that serves."""
    said = []
    for line in run.stderr:
        said.append(line)
        if found := re.search(r"serving on \d+ ranks, processes ([\d ]+)", line):
            return [int(pid) for pid in found[1].split()]
    raise AssertionError("".join(said))


def run_through_kills(victims, *flags):
    """Each is killed once the one before has been replaced."""
    command = [sys.executable, "-m", "eplb", "run", "--elastic", "--json", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            group = next_group(run)
            for victim in victims:
                os.kill(group.pop(victim), signal.SIGKILL)
                assert next_group(run) == group
                joined = next_group(run)
                assert joined[:3] == group
                group = joined
            summary = json.loads(run.communicate()[0])
        finally:
            run.kill()
    assert (run.returncode, summary["layouts_agree"]) == (0, True)
    return summary


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_ranks_are_killed_and_replaced_while_every_answer_stays_right():
    summary = run_through_kills([2, 0], "--steps", 1000)  # rank 0 also hosts the store and leads the vote
    print(summary["regroups"])
    assert summary["steps"] == 1000
    assert summary["max_abs_error"] <= 1e-4
    assert [change["ranks"] for change in summary["regroups"]] == [3, 4, 3, 4]
    # 4 layers of 11 slots: a newcomer's are all filled, and a loss moves only the experts that have no other copy.
    moved = [change["experts_moved"] for change in summary["regroups"]]
    assert moved[0] < moved[1] == moved[3] == 44 >= moved[2]
    assert min(summary["rank_load_after"]) > 0.7 * max(summary["rank_load_after"])


def answers_through_kills(model, prompts, new_tokens, victims, folder):
    (folder / "prompts").write_text("\n".join(prompts))
    flags = ["--model", model, "--prompts", folder / "prompts", "--max-new-tokens", new_tokens]
    summary = run_through_kills(victims, *flags)
    assert [output["prompt"] for output in summary["outputs"]] == prompts
    print(summary["regroups"])
    return [output["text"] for output in summary["outputs"]]


def greedy_texts(name, prompts, new_tokens):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, words = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    texts = {}
    for prompt in set(prompts):
        ids = words(prompt, return_tensors="pt")["input_ids"]
        new = model.generate(ids, max_new_tokens=new_tokens, do_sample=False)[0, ids.shape[1] :]
        texts[prompt] = words.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return [texts[prompt] for prompt in prompts]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_dead_ranks_prompts_are_answered_by_the_others_as_the_whole_model_would(tmp_path):
    model = save_with_tokenizer("mixtral", tmp_path / "model")
    prompts = [f"w{3 + number % 40} w9 w{5 + number % 8}" for number in range(160)]
    assert answers_through_kills(model, prompts, 16, [0], tmp_path) == greedy_texts(model, prompts, 16)


@pytest.mark.model
@pytest.mark.timeout(1800)
def test_granite_goes_on_through_a_kill_with_the_whole_models_answers(tmp_path):
    model = "ibm-granite/granite-3.1-1b-a400m-instruct"
    prompts = ["The capital of France is", "def fibonacci(n):", "Water boils at", "One, two, three,", "A kernel is"] * 8
    assert answers_through_kills(model, prompts, 8, [2], tmp_path) == greedy_texts(model, prompts, 8)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--spare-slots", 1], "5 slots short. Give --spare-slots 3"), (["--source", "peer"], "host store")],
)
def test_a_run_that_could_not_lose_a_rank_is_refused(flags, cause, cli):
    status, _, err = cli("run", "--elastic", *flags)
    assert status == 2
    assert cause in " ".join(err.split())
