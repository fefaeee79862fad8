import json

import numpy as np
import pytest

from eplb.bench._speedup import _EXPERTS_PER_RANK, _popularity
from eplb.planner import rank_load
from eplb.worker import start_layout


@pytest.mark.parametrize("ranks", [2, 5])
def test_the_skewed_load_falls_three_to_one_and_shifts(ranks):
    layout = start_layout(_EXPERTS_PER_RANK * ranks, ranks)[None]
    for phase in range(3):
        load = rank_load(_popularity(ranks, phase, 0)[None], layout)[0]
        np.testing.assert_allclose(load, np.where(np.arange(ranks) == phase % ranks, 3, 1), rtol=0.01)


@pytest.mark.slow
def test_overhead_reports_its_ratio_to_the_floor(cli):
    status, out, _ = cli("bench", "overhead", "--layers", 3, "--experts", 16, "--rounds", 1, "--json")
    result = json.loads(out)
    assert status == 0
    assert result["ratio_to_floor"] == pytest.approx(result["ours_us"] / result["floor_us"])
    assert 1 < result["launches"] < result["level_launches"]
    assert result["private_bytes_added"] < result["pool_bytes"] + result["store_bytes"] / 20


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_speedup_reports_the_ideal_and_how_it_was_measured(ranks, cli):
    from eplb.bench._cores import available_cores

    status, out, _ = cli("bench", "speedup", "--ranks", ranks, "--steps", 24, "--width", 16, "--json")
    result = json.loads(out)
    assert status == 0
    assert result["ideal_speedup"] == pytest.approx(3 * ranks / (ranks + 2), rel=0.03)
    assert ("CPU time" in result["measured_as"]) == (ranks > len(available_cores()))
