"""Moves over the engines' own weight processing, for each format and expert kernel. See quantised/matrix.py."""

import json
import subprocess
from functools import cache
from pathlib import Path

import pytest
from engines.isolated import is_isolated
from engines.quantised.cases import NOT_ALLOWED, cases_of
from engines.servers import ENGINES

SECONDS = 900
pytestmark = [pytest.mark.servers, pytest.mark.timeout(SECONDS + 60)]
FLAGS = {"vllm": "--moe-backend", "sglang": "--moe-runner-backend"}


def cases(wanted):
    return [
        pytest.param(name, case, id=f"{name} {case}", marks=[pytest.mark.older] * ("-" in name))
        for name in ("vllm", "sglang", "vllm-0.33.0", "sglang-0.5.23")
        for case in cases_of(name)
        if wanted(case)
    ]


@pytest.fixture(scope="module")
def stages_of(tmp_path_factory):
    """One process for each engine runs all its cases."""

    @cache
    def run(name):
        assert is_isolated(), "run this through tests/engines/isolated.py, as `make test-engines` does"
        results = tmp_path_factory.mktemp(name) / "results.json"
        command = [ENGINES / name / "bin" / "python", "-m", "engines.quantised.matrix", name, results]
        done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=SECONDS)
        return json.loads(results.read_text()) if results.exists() else done.stderr

    def stages(name, case):
        results = run(name)
        assert isinstance(results, dict), results
        found = results[str(case)]
        assert "failure" not in found, found["failure"]
        return found

    return stages


@pytest.mark.parametrize(("name", "case"), cases(lambda case: not case.refused))
def test_after_a_move_the_kernel_gets_what_a_fresh_load_would_give_it(stages_of, name, case):
    stages = stages_of(name, case)
    assert {"start", "fill", "saved layout", "move"} <= stages.keys(), stages
    for stage in stages.keys() - {"list alone"}:
        found = stages[stage]
        assert found.get("compared", 0) >= 4, (stage, found)
        assert (found["wrong"], found["error"], found["moved"]) == ([], "", stage not in ("start", "fill")), stage


@pytest.mark.parametrize(("name", "case"), cases(lambda case: case.refused not in ("", NOT_ALLOWED)))
def test_what_cannot_move_serves_on_unchanged_and_names_the_tensor_and_the_flag(stages_of, name, case):
    stages = stages_of(name, case)
    assert not stages["move"]["moved"]
    for stage in stages.keys() - {"list alone"}:
        if stage == "fill" and "stopped" in stages[stage]:  # spare slots that hold no expert must not serve
            assert case.refused in stages[stage]["stopped"]
        else:
            assert stages[stage].get("wrong") == [], (stage, stages[stage])
    assert case.refused in stages["move"]["error"] and FLAGS[name.partition("-")[0]] in stages["move"]["error"]


@pytest.mark.parametrize(("name", "case"), cases(lambda case: case.refused == NOT_ALLOWED))
def test_the_engine_itself_refuses_to_balance_these(stages_of, name, case):
    assert "not allowed" in stages_of(name, case)


@pytest.mark.parametrize(("name", "case"), cases(lambda case: case.list_fails))
def test_the_engines_own_list_is_not_enough(stages_of, name, case):
    found = stages_of(name, case)["list alone"]
    assert found.get("wrong") or found.get("stopped"), found
