import os
import sys
from types import SimpleNamespace

import pytest

from eplb import EplbError
from eplb.cluster import group_options
from eplb.cluster._priorities import parse_schedule, priorities


@pytest.fixture(autouse=True)
def no_overrides(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("QOS_", "EPLB_QOS_", "NCCL_IB_"))]:
        monkeypatch.delenv(name)


class HcclOptions:
    """Like the pybind class, it hands out copies of its dictionary."""

    _config = ()

    @property
    def hccl_config(self):
        return dict(self._config)

    @hccl_config.setter
    def hccl_config(self, config):
        self._config = tuple(config.items())


@pytest.fixture
def torch_npu(monkeypatch):
    c10d = SimpleNamespace(ProcessGroupHCCL=SimpleNamespace(Options=HcclOptions))
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=SimpleNamespace(_distributed_c10d=c10d)))


def nccl_options():
    return SimpleNamespace(config=SimpleNamespace(traffic_class=None))


def test_gloo_gets_no_options():
    assert group_options("dispatch", "gloo") is None


def test_dispatch_outranks_migration_and_roce_is_left_alone_by_default(torch_npu):
    assert group_options("dispatch", "hccl").hccl_config == {"hccl_sdma_qos": 6}
    assert group_options("migration", "cpu:gloo,npu:hccl").hccl_config == {"hccl_sdma_qos": 2}
    assert group_options("dispatch", "nccl") is None


@pytest.mark.parametrize(("chip", "expected"), [(223, {}), (253, {"hccl_sdma_qos": 6}), (260, {"hccl_sdma_qos": 6})])
def test_only_chips_from_a3_on_get_an_sdma_priority(torch_npu, monkeypatch, recwarn, chip, expected):
    sys.modules["torch_npu"].npu = SimpleNamespace(get_soc_version=lambda: chip)
    assert (group_options("dispatch", "hccl").hccl_config, len(recwarn)) == (expected, 0)
    monkeypatch.setenv("EPLB_QOS_SDMA", "{ep:high}")
    assert (group_options("dispatch", "hccl").hccl_config, len(recwarn)) == (expected, int(not expected))


def test_a_world_that_was_started_without_a_back_end_gets_its_devices(torch_npu, monkeypatch):
    monkeypatch.setattr("torch.distributed.get_backend_config", lambda: "cpu:gloo,npu:hccl")
    assert group_options("dispatch", "undefined").hccl_config == {"hccl_sdma_qos": 6}


def test_hccl_options_are_merged_and_follow_the_overrides(monkeypatch):
    monkeypatch.setenv("QOS_SDMA_LOW", "1")
    monkeypatch.setenv("QOS_ROCE_LOW", " 2 ")
    options = HcclOptions()
    options.hccl_config = {"hccl_buffer_size": 100}
    assert group_options("migration", "hccl", options).hccl_config == {
        "hccl_buffer_size": 100,
        "hccl_sdma_qos": 1,
        "qos_service_level": 2,
        "qos_traffic_class": 64,
    }


@pytest.mark.parametrize(("network", "expected"), [("roce", 160), ("infiniband", 5)])
def test_nccl_traffic_class_depends_on_the_network(monkeypatch, network, expected):
    monkeypatch.setenv("EPLB_QOS_NETWORK", network)
    monkeypatch.setattr("torch.distributed.ProcessGroupNCCL", SimpleNamespace(Options=nccl_options), raising=False)
    assert group_options("dispatch", "nccl").config.traffic_class == expected


def test_a_priority_that_nccl_will_not_apply_is_reported(monkeypatch):
    monkeypatch.setenv("EPLB_QOS_ROCE", "{ep:high}")
    with pytest.warns(UserWarning, match="no priority"):
        group_options("dispatch", "nccl", SimpleNamespace(config=SimpleNamespace()))
    monkeypatch.setenv("NCCL_IB_TC", "106")
    with pytest.warns(UserWarning, match="NCCL_IB_TC overrides"):
        group_options("dispatch", "nccl", nccl_options())


def test_a_manual_schedule_takes_spaces_and_fills_in_derived_groups():
    values = priorities(parse_schedule("{ tp :High, pp: low ,dp:low, ep_dp:high}"), "sdma")
    assert (values["tp"], values["tp-ep-mp"], values["ep-dp"]) == (6, 6, 6)
    assert (values["mp"], values["tp-ep-pp"], values["dp-cp"], values["migration"]) == (2, 2, 2, 2)
    assert values["embd"] == values["dispatch"] == 4


def test_the_higher_of_two_groups_is_the_higher_level_not_the_larger_number(monkeypatch):
    monkeypatch.setenv("QOS_ROCE_HIGH", "0")
    assert priorities({"tp": "high", "pp": "low"}, "roce")["tp-ep-mp"] == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [("{tq:high}", "unknown domain"), ("{tp:top}", "NAME:LEVEL"), ("{tp:low,tp:high}", "twice"), ("{}", "empty")],
)
def test_a_wrong_schedule_is_refused(text, cause):
    with pytest.raises(EplbError, match=cause):
        parse_schedule(text)


@pytest.mark.parametrize(("name", "value"), [("QOS_SDMA_HIGH", "8"), ("QOS_SDMA_LOW", "x"), ("EPLB_QOS_NETWORK", "x")])
def test_a_wrong_variable_is_named(monkeypatch, torch_npu, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(EplbError, match=name):
        group_options("dispatch", "hccl")
