import json
from pathlib import Path

import pytest
import python_npu
import torch
from like_torchrun import run_two_ranks
from thread_ranks import on_ranks

from eplb.cli._doctor import _report
from eplb.doctor import CHECK_NAMES, _examine, _moves, _routes
from eplb.doctor._fixture import Place
from eplb.worker import Staging
from eplb.worker.native import _torch_kernels

NOT_ON_A_CPU = ["triton", "graph across a commit", "no host sync", "FRACTAL_NZ weights"]


def outcomes(checks, monkeypatch, give_up=pytest.fail):
    monkeypatch.setattr(_examine, "_CHECKS", checks)
    events = []
    on_ranks(2, lambda group: _examine.run_checks(Place(torch.device("cpu"), group, False), events.append, give_up))
    return events


@pytest.mark.slow
def test_the_cpu_passes_and_what_it_cannot_run_is_not_counted(cli):
    status, out, _ = cli("doctor", "--device", "cpu", "--json")
    report = json.loads(out)
    assert (status, report["passed"]) == (0, True), report
    assert [check["name"] for check in report["not_run"]] == NOT_ON_A_CPU
    assert [check["name"] for check in report["checks"]] == [name for name in CHECK_NAMES if name not in NOT_ON_A_CPU]


@pytest.mark.slow
def test_under_torchrun_one_rank_reports():
    assert run_two_ranks("-m", "eplb", "doctor").count("5 passed, 0 failed, 4 not run") == 1


def test_a_wrong_kernel_and_wrong_bytes_are_found(monkeypatch):
    route = _torch_kernels.route
    monkeypatch.setattr(_torch_kernels, "route", lambda *arguments: route(*arguments).flip(1))
    monkeypatch.setattr(Staging, "_write_slots", lambda staging: None)
    events = outcomes({"kernels": _routes.kernels, "moved bytes": _moves.moved_bytes}, monkeypatch)
    report = _report("cpu", events, ("kernels", "moved bytes"), "")
    assert not report["passed"]
    assert "a slot of another expert" in report["checks"][0]["detail"]
    assert "other bytes" in report["checks"][1]["detail"]


def test_a_check_that_fails_on_one_rank_fails(monkeypatch):
    [_, outcome] = outcomes({"one": lambda place: str(1 / (1 - place.group.rank()))}, monkeypatch)
    assert (outcome["passed"], outcome["detail"]) == (False, "rank 1: ZeroDivisionError: division by zero")


def test_a_crash_fails_its_check_and_leaves_the_rest_not_run():
    report = _report("cuda", [{}, {"name": "a", "passed": True, "detail": ""}], ("a", "b", "c"), "rank 1 was killed")
    assert [(check["name"], check["passed"]) for check in report["checks"]] == [("a", True), ("b", False)]
    assert [check["name"] for check in report["not_run"]] == ["c"]
    assert not report["passed"]


def test_a_missing_device_is_bad_input(cli):
    status, _, error = cli("doctor", "--device", "npu")
    assert status == 2
    assert "torch_npu" in error


@pytest.mark.slow
def test_on_the_stand_in_npu():
    python_npu.run_tests(Path(__file__).with_name("on_default_npu.py"))
