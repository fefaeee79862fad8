"""Run by test_doctor.py, in a process that has the stand-in NPU."""

import pytest
import torch
import torch_npu
from thread_ranks import on_ranks

from eplb.doctor import _moves
from eplb.doctor._fixture import Place


def switch():
    return torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT")


def test_the_fractal_nz_check_runs_with_the_default_switch_and_restores_it():
    assert switch() == b"disable"
    [detail] = on_ranks(1, lambda group: _moves.fractal_nz(Place(torch.device("npu:0"), group, False)))
    assert "one tensor per slot" in detail and switch() == b"disable"


@pytest.mark.parametrize("allowed", [True, False])
def test_a_check_that_fails_restores_it_too(monkeypatch, allowed):
    torch.npu.config.allow_internal_format = allowed
    before = switch()
    monkeypatch.setattr(_moves, "_move_and_compare", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        on_ranks(1, lambda group: _moves.fractal_nz(Place(torch.device("npu:0"), group, False)))
    assert switch() == before
