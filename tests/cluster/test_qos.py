import json
import os
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from model_configs import DEEPSEEK_V3, write_config

from eplb.cluster._priorities import LEVELS, parse_schedule, priorities
from eplb.cluster._queues import Topology, assign, partitions
from eplb.cluster._traffic import Domain, Parallelism

FAR = np.array([[0, 8]])
A2 = Topology.of("a2")


@pytest.fixture
def qos(cli, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("QOS_", "SuperNode"))]:
        monkeypatch.delenv(name)

    def run(arguments):
        status, out, err = cli("qos", "--model", write_config(tmp_path, DEEPSEEK_V3), *arguments.split(), "--json")
        return json.loads(out) if status == 0 else err

    return run


def test_ranks_are_laid_out_tp_cp_ep_dp_pp():
    layout = Parallelism(tp=2, cp=2, dp=4, ep=2, pp=2)
    first = {axis: layout.groups(axis)[0].tolist() for axis in ("tp", "cp", "ep", "dp", "pp")}
    assert first == {"tp": [0, 1], "cp": [0, 2], "ep": [0, 4], "dp": [0, 4, 8, 12], "pp": [0, 16]}
    assert all(sorted(layout.groups(axis).ravel()) == list(range(32)) for axis in first)
    assert Parallelism(tp=2, dp=4, ep=4, ep_spans_tp=True).groups("ep").tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_volumes_are_bytes_per_step_on_one_scale(qos):
    domains = qos("--tp 2 --dp 8 --pp 2 --tokens 100 --disaggregated")["domains"]
    hidden = 800 * 7168 * 2
    assert {name: domain["total_bytes"] for name, domain in domains.items()} == {
        "tp": 2 * hidden * (61 + 3),
        "dp": 32 * 7 * 4,
        "pp": hidden,
        "ep": 2 * hidden * 8 * 15 / 16 * 58,
        "migration": 32 * 3 * 7168 * 2048,
        "kv": 800 * 4 * 61 * 576 * 2,
    }
    assert [domains[name]["exposed_share"] for name in ("ep", "kv", "migration")] == [1, 1 / 61, 0]


def test_a_ring_is_hidden_and_ulysses_is_exposed(qos):
    shares = [qos(f"--cp 4 --ulysses {n} --phase prefill")["domains"]["cp"]["exposed_share"] for n in (1, 2, 4)]
    assert shares[0] == 0 < shares[1] < shares[2] == 1


def test_the_topology_decides_which_links_a_domain_crosses(qos, monkeypatch):
    def links(arguments):
        domains = qos(f"--tp 2 --dp 8 {arguments}")["domains"]
        return domains["tp"]["links"], domains["ep"]["links"]

    assert links("--topology A3") == ([], ["sdma"])
    assert links("--topology a2") == ([], ["sdma", "roce"])
    assert links("--topology gpu --block 72") == ([], [])
    monkeypatch.setenv("SuperNodeDieNum", "8")
    assert links("--topology a3") == ([], ["sdma", "roce"])


@pytest.mark.parametrize("layout", ["--dp 2", "--dp 32 --moves 1e-9", "--tp 8 --dp 4 --pp 2 --cp 2 --overlap"])
def test_migration_is_always_below_dispatch_and_the_exports_say_the_same(qos, layout):
    result = qos(f"{layout} --disaggregated --enable-roce")
    for link in ("sdma", "roce"):
        assert result[link]["migration"] < result[link]["dispatch"]
        assert priorities(parse_schedule(result["environment"][f"EPLB_QOS_{link.upper()}"]), link) == result[link]
    assert result["warnings"] == []


def test_five_domains_have_41_partitions():
    assert len(list(partitions([Domain(name, FAR, 1, 1) for name in "abcde"], 3))) == 41


def test_the_most_exposed_queue_is_highest_and_a_tie_loses_no_domain():
    def schedule(*shares):
        return assign([Domain(n, FAR, 9, s, True) for n, s in zip("abc", shares, strict=True)], A2, "roce").schedule

    assert schedule(1.0, 0.5, 0.1) == {"a": "high", "b": "middle", "c": "low"}
    assert sorted(schedule(1, 1, 1).values()) == sorted(LEVELS)


def test_domains_that_never_meet_share_the_middle_queue():
    domains = [Domain("tp", FAR, 9, 1), Domain("dp", FAR, 9, 1), Domain("pp", np.array([[0, 1]]), 9, 1, True)]
    assert set(assign(domains, A2, "roce").schedule.values()) == {"middle"}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 1000), st.floats(0, 1), st.booleans()), min_size=1, max_size=6))
def test_no_assignment_has_less_conflict(traffic):
    domains = [Domain(str(index), FAR, *values) for index, values in enumerate(traffic)]

    def conflict(levels):
        pairs = combinations(zip(domains, levels, strict=True), 2)
        return sum(min(a.total, b.total) for (a, x), (b, y) in pairs if x == y and (a.concurrent or b.concurrent))

    found = assign(domains, A2, "roce")
    least = min(map(conflict, product(LEVELS, repeat=len(domains))))
    assert found.conflict == conflict(found.schedule.values()) == least


def test_mindspeeds_flags_and_overrides_work_without_a_model(cli, monkeypatch):
    monkeypatch.setenv("QOS_SDMA_HIGH", "7")
    flags = ("--aiqos", "--aiqos-mode", "manual", "--aiqos-schedule", "{tp:high,pp:low}", "--aiqos-enable-roce")
    result = json.loads(cli("qos", *flags, "--json")[1])
    assert [result["sdma"][name] for name in ("tp", "pp", "dp", "mp", "tp-ep-mp")] == [7, 2, 4, 2, 7]
    assert "export EPLB_QOS_ROCE='{tp:high,pp:low}'" in cli("qos", *flags)[1]


def test_a_schedule_that_lets_migration_delay_dispatch_is_warned_of(qos):
    assert "migration is not below dispatch" in qos("--dp 8 --schedule ep:low")["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--dp 8 --ep 3", "ep 3 does not divide"),
        ("--tp 0", "tp is 0"),
        ("--dp 2 --pp 62", "61 layers"),
        ("--dp 2 --moves nan", "moves is nan"),
        ("--dp 2 --mode manual", "needs --schedule"),
        ("", "single rank"),
    ],
)
def test_an_impossible_request_is_refused(qos, arguments, cause):
    assert cause in qos(arguments)


def test_any_moe_config_gives_priorities(cli, tmp_path):
    config = {"model_type": "new", "num_hidden_layers": 3, "num_experts": 4, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config | {"hidden_size": 64, "moe_intermediate_size": 32}))
    status, out, _ = cli("qos", "--model", tmp_path, "--dp", "4", "--disaggregated", "--json")
    found = json.loads(out)
    assert status == 0 and found["domains"]["migration"]["total_bytes"] == 4 * 3 * 64 * 32 * 2
    assert "rough guess" in found["warnings"][0]
