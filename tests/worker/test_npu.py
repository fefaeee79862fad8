"""The accelerator path, against a stand-in for torch.npu that defers its copies."""

import subprocess
import sys
from pathlib import Path

import pytest
import stand_in_npu
import torch
from thread_ranks import Engine, on_ranks, wait_until

from eplb import EplbError
from eplb.worker._device import resolve_device


@pytest.fixture
def npu(monkeypatch):
    for module in ("_device", "native._collector"):
        monkeypatch.setattr(f"eplb.worker.{module}.device_api", lambda device: stand_in_npu)
    monkeypatch.setattr(torch.Tensor, "copy_", stand_in_npu.copy_)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def serve_a_plan_of_many_commits(group, source):
    """Returns how many passes were wrong. The next commit is always staged before the last one's copies have run."""
    engine, wrong = Engine(group, experts=12, dispatch="static"), 0
    with engine.attach(source=source, staging_bytes=1800, checksum=True, interval=4) as balancer:
        engine.send(engine.plan(1))
        while not balancer.status()["plans_committed"]:
            engine.wait_staged()
            stand_in_npu.current_stream().synchronize()
            hidden, ids = torch.ones(12, 8), torch.arange(12)[:, None]
            for layer, whole in zip(engine.layers, engine.whole, strict=True):
                served, expected = layer(hidden, ids, ids + 1.0), whole(hidden, ids, ids + 1.0)
                wrong += not torch.allclose(served, expected, atol=1e-4)
            balancer.step()
        wait_until(lambda: not engine.uploads.empty())
        report = engine.uploads.get()
        assert report.total.tolist() == [[4] * 12] * 3
        assert report.token_seconds > 0
    return wrong


@pytest.mark.parametrize("source", ["host", "peer"])
def test_the_pool_is_reused_only_after_the_commits_copies_have_run(npu, source):
    assert on_ranks(2, lambda group: serve_a_plan_of_many_commits(group, source)) == [0, 0]


def test_the_stand_in_catches_a_missing_wait(npu, monkeypatch):
    monkeypatch.setattr(stand_in_npu.Stream, "wait_event", lambda stream, event: None)
    assert any(on_ranks(2, lambda group: serve_a_plan_of_many_commits(group, "host")))


def test_npu_is_reached_through_torch_npu(tmp_path):
    (tmp_path / "torch_npu.py").write_text(
        "import torch, stand_in_npu\n"
        "torch.utils.rename_privateuse1_backend('npu')\n"
        "torch._register_device_module('npu', stand_in_npu)\n"
    )
    program = (
        f"import sys; sys.path += [{str(tmp_path)!r}, {str(Path(stand_in_npu.__file__).parent)!r}]\n"
        "from eplb.worker._device import BACKENDS, Device, resolve_device\n"
        "device = Device(resolve_device('npu'))\n"
        "with device.side(after=device.mark()): print(device.torch, BACKENDS['npu'], type(device._side).__module__)\n"
    )
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shown.split() == ["npu:0", "hccl", "stand_in_npu"]


@pytest.mark.parametrize(("name", "cause"), [("tpu", "unknown device"), ("cuda:99", "no device"), ("npu:99", "npu")])
def test_a_missing_device_is_named(name, cause):
    with pytest.raises(EplbError, match=cause):
        resolve_device(name)
