import re
import runpy
from pathlib import Path

from like_torchrun import run_two_ranks
from tiny_models import save_with_tokenizer

from eplb.scheduler import start_scheduler


def run_example(name, *args, **variables):
    return run_two_ranks(Path(__file__).parents[1] / "examples" / name, *args, **variables)


def test_embedded_in_an_engine():
    assert len(re.findall(r"rank \d: [1-9]\d* plans", run_example("embedded.py"))) == 2


def test_against_a_standalone_daemon():
    with start_scheduler() as daemon:
        printed = run_example("standalone.py", EPLB_SCHEDULER=daemon.address, EPLB_AUTH_KEY=daemon.auth_key)
    assert len(re.findall(r"rank \d: [1-9]\d* plans", printed)) == 2


def test_on_a_transformers_model(tmp_path):
    printed = run_example("transformers_model.py", save_with_tokenizer("granitemoe", tmp_path))
    steps = dict(re.findall(r"rank (\d): (\d+) steps, 'w3 w3", printed))
    assert steps["0"] == steps["1"] != "0"


def test_a_unit_test_of_mindie_sds_thread_body():
    names = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "mindiesd_unit_test.py"))
    tests = [test for name, test in names.items() if name.startswith("test_")]
    assert len(tests) == 3
    for test in tests:
        test()
