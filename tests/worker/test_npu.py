"""The accelerator path, on a device written in Python."""

from pathlib import Path

import pytest
import python_npu

from eplb import EplbError
from eplb.worker._device import resolve_device


@pytest.mark.parametrize("which", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_worker_on_the_stand_in_device(which):
    python_npu.run_tests(Path(__file__).with_name("on_npu.py"), "-m", which)


@pytest.mark.parametrize(("name", "cause"), [("tpu", "unknown device"), ("cuda:99", "no device"), ("npu:99", "npu")])
def test_a_missing_device_is_named(name, cause):
    with pytest.raises(EplbError, match=cause):
        resolve_device(name)
