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

from eplb.core import RankError
from eplb.scheduler import start_scheduler
from eplb.serving import RunConfig, _elastic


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


TRAP = """
import os, pkgutil, signal
from eplb.core import LayoutError

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

def refuse():
    raise LayoutError("no copy is left")

def set_trap(owner, name, at_call, action):
    owner, calls = pkgutil.resolve_name(owner), []
    real = getattr(owner, name)

    def trapped(*args, **options):
        calls.append(None)
        if len(calls) == at_call:
            globals()[action]()
        return real(*args, **options)

    setattr(owner, name, trapped)

for trap in TRAPS.get(int(os.environ["LOCAL_RANK"]), []):
    set_trap(*trap)
"""


@pytest.fixture
def run_with_traps(tmp_path, monkeypatch):
    """Kills rank 2 of 3 once they serve, and ends the run when 3 serve again. Returns the first and the last group.

    `traps` has, by the order in which processes start, the calls at which something else goes wrong.
    """

    def run(traps):
        groups = []

        def progress(event):
            if found := re.search(r"serving on 3 ranks, processes ([\d ]+)", event.get("phase", "")):
                groups.append([int(pid) for pid in found[1].split()])
                if len(groups) == 1:
                    os.kill(groups[0][2], signal.SIGKILL)
                for member in ranks._group if len(groups) == 2 else ():
                    member.tell(stop=True)

        (tmp_path / "sitecustomize.py").write_text(f"TRAPS = {traps!r}\n{TRAP}")
        # One rank can hold all experts.
        config = RunConfig(ranks=3, spare_slots=21, steps=10**6, dispatch="static", verify=True, elastic=True)
        with start_scheduler() as scheduler:
            monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
            with _elastic.ElasticRanks(config) as ranks:
                summary = ranks.run(scheduler.address, scheduler.auth_key, progress)
        assert summary["ranks"] == 3 and summary["layouts_agree"] and summary["max_abs_error"] <= 1e-4
        return *groups[:2], summary["warnings"]

    return run


STARTING = ("eplb.serving.rank._elastic", "_warm_up", 1, "die")
FORMING = ("torch.distributed", "init_process_group", 2, "die")
REGROUPING = ("eplb.worker:Balancer", "regroup", 1, "die")
HALF_REGROUPED = ("eplb.worker.native:NativeEngine", "agree_on_dispatch", 2, "die")
FIRST_GROUP = ("torch.distributed", "init_process_group", 1, "die")
ATTACHING = ("eplb.serving.rank._elastic", "attach", 1, "die")


@pytest.mark.parametrize(
    ("traps", "survivors"),
    [
        pytest.param({1: [FORMING], 3: [STARTING]}, [0], id="while the group forms, and a replacement as it starts"),
        pytest.param({1: [REGROUPING]}, [0], id="in the regroup", marks=pytest.mark.slow),
        pytest.param({1: [HALF_REGROUPED]}, [0], id="late in the regroup", marks=pytest.mark.slow),
        pytest.param({0: [FORMING]}, [1], id="the store's host", marks=pytest.mark.slow),
        pytest.param({3: [ATTACHING]}, [0, 1], id="a replacement as it joins", marks=pytest.mark.slow),
        pytest.param({1: [FIRST_GROUP]}, [0, 1], id="in the first group", marks=pytest.mark.slow),
    ],
)
def test_a_second_death_costs_no_other_rank(run_with_traps, traps, survivors):
    first, last, warnings = run_with_traps(traps)
    assert not any("loaded the model again" in warning for warning in warnings)
    assert [rank for rank, pid in enumerate(first) if pid in last] == survivors


@pytest.mark.slow
def test_a_rank_that_does_not_leave_a_broken_group_is_replaced(run_with_traps):
    first, last, _ = run_with_traps({1: [("eplb.serving.rank._elastic:_ElasticRank", "leave", 1, "freeze")]})
    assert last[0] == first[0] and first[1] not in last


@pytest.mark.slow
def test_ranks_that_cannot_regroup_load_the_model_again_and_say_so(run_with_traps):
    refusing = ("eplb.worker:Balancer", "regroup", 1, "refuse")
    first, last, warnings = run_with_traps({0: [refusing], 1: [refusing]})
    assert last[:2] == first[:2] and re.search("loaded the model again.*no copy is left", warnings[0])


def test_ranks_that_never_start_are_not_replaced_for_ever(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nos._exit(7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with (
        _elastic.ElasticRanks(RunConfig(ranks=2, spare_slots=16, elastic=True)) as ranks,
        pytest.raises(RankError, match=r"5 ranks in a row died before they had served.*status 7"),
    ):
        ranks.run(None, None, lambda event: None)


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
