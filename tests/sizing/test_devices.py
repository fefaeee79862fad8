from pathlib import Path

import pytest

from eplb import EplbError
from eplb.sizing._device import device_names, read_device


def test_every_built_in_profile_opens_and_names_its_sources():
    assert {"h100", "h200", "h800", "h20", "a2", "a3", "a100", "b200", "gb200", "gb300", "mi300x"} <= set(
        device_names()
    )
    assert all(read_device(name).sources for name in device_names())
    h800, h100 = read_device("H800"), read_device("h100")
    assert (h800.name, h800.node_gb_per_s, h800.tflops_8bit) == ("h800", 200, h100.tflops_8bit)


def test_a_version_1_profile_opens_and_overrides_its_family():
    device = read_device(str(Path(__file__).parent / "data" / "device-v1.yaml"))
    assert (device.name, device.network_gb_per_s, device.matrix) == ("example", 12.5, 0.7)
    assert device.attention == read_device("h100").attention


@pytest.mark.parametrize(
    "text", ["base: h20\nmemory_gib: 141\n", '\ufeff{\r\n\t"Base": "H20",\r\n\t"memory_gib": 1.41e2\r\n}']
)
def test_a_profile_can_change_one_figure_of_another(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8")
    device = read_device(str(tmp_path / "mine.yaml"))
    assert (device.name, device.memory_gib, device.matrix) == ("mine", 141, 0.93)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\nbase: h100", "Upgrade eplb"),
        ("base: b300", "unknown base 'b300'.*h100"),
        ("memory_gib: 80", "needs a family"),
        ("family: hopper\nmemory_gib: 80", "lacks tflops_16bit"),
        ("base: h100\nmemory_gb: 80", "unknown key 'memory_gb'.*memory_gib"),
        ("base: h100\nmemory_gib: 80 GB", "with no unit"),
        ("base: h100\nmemory_gib: true", "memory_gib is True"),
        ("base: h100\nmatrix: 70", "matrix is 70"),
        ("base: h100\ndevices_per_node: 2.5", "whole number"),
        ("base: h100\nfull_mesh: 3", "true or false"),
        ("base: h100\nmemory_gib: 80\nmemory_gib: 96", "appears twice"),
        ("base: h100\nfp8_as: fp4", "one of fp8"),
        ("base: h100\nname: " + "x" * 2000, "Shorten it"),
        ("- h100", "not a device profile"),
    ],
)
def test_a_bad_profile_names_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(EplbError, match=message):
        read_device(str(tmp_path / "mine.yaml"))
