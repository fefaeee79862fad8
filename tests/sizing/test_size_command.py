import csv
import json
import os
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from model_configs import DEEPSEEK_V3, QWEN3_30B, write_config

from eplb.formats._bandwidth import write_bandwidth
from eplb.sizing import _search

RATES = [f"tokens_per_s_per_device{kind}" for kind in ("_unbalanced", "", "_perfect")]
RATIO = "--enable-optimize-prefill-decode-ratio --prefill-devices-per-instance 2 --decode-devices-per-instance 4"


@pytest.fixture
def size(cli, tmp_path, monkeypatch):
    """Runs `eplb size` on a small model; later options win over the defaults."""
    monkeypatch.chdir(tmp_path)

    def run(options="", config=QWEN3_30B, **changes):
        defaults = "--input-length 2048 --output-length 512 --num-devices 8" + " --device h100" * (
            "--device" not in options
        )
        return cli("size", write_config(tmp_path, config, **changes), *f"{defaults} {options}".split())

    return run


@pytest.fixture
def result(size):
    def run(options="", **model):
        status, out, err = size(f"{options} --json", **model)
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


@pytest.fixture
def skewed(tmp_path):
    np.save(tmp_path / "load.npy", np.random.default_rng(0).lognormal(8, 1.2, (48, 128)).astype(int))
    return "--load load.npy"


def test_rows_are_ranked_and_keep_to_the_limits(result):
    found = result("--ttft-limits 400 --tpot-limits 15")
    rates = [row["tokens_per_s_per_device"] for row in found["rows"]]
    assert len(rates) > 20 and rates == sorted(rates, reverse=True)
    for row in found["rows"]:
        assert row["ttft_ms"] <= 400 and row["tpot_ms"] <= 15 and sum(row["memory_gib"].values()) <= 80
        assert row["tp"] * row["dp"] == row["ep"] * row["moe_tp"] * row["moe_dp"] == 8
    assert "assumes" in found["balance"] and found["rows"][0]["tokens_per_s_per_device_unbalanced"] is None


def test_disaggregated_mode_sizes_both_phases_even_without_limits(result):
    best = {row["phase"]: row for row in reversed(result("--disagg --tp-sizes 1")["rows"])}
    assert best["prefill"]["tpot_ms"] is best["decode"]["ttft_ms"] is None
    assert best["prefill"]["batch_size"] <= 8 and best["decode"]["limited_by"] == "memory"


@pytest.mark.parametrize("devices", [72, 144, 320])
def test_sizes_that_are_no_power_of_two_are_searched(result, devices):
    found = result(f"--num-devices {devices} --tp-sizes 1 --moe-dp-sizes 1 --disagg", config=DEEPSEEK_V3)
    assert {row["slots_per_rank"] for row in found["rows"] if row["ep"] == devices} == {-(-256 // devices)}
    assert any("does not divide the experts' width" in row["reason"] for row in found["rejected"])


def test_a_load_prices_no_balancing_ours_and_perfect(result, skewed):
    rows = result(f"{skewed} --num-devices 64 --ep-sizes 1 64 --tp-sizes 1 --moe-dp-sizes 1 --disagg")["rows"]
    for row in rows:
        unbalanced, ours, perfect = (row[key] for key in RATES)
        if row["ep"] == 1:
            assert unbalanced == ours == perfect
        else:
            assert 1.2 * unbalanced < ours <= perfect and row["spare_slots"] > 0
            assert row["balance_unbalanced"] < 0.3 < 0.8 < row["balance"]


def test_an_even_load_gains_nothing_and_dense_layers_are_skipped(result):
    np.save("even.npy", np.concatenate([np.zeros((3, 256)), np.full((58, 256), 1000)]))
    options = "--num-devices 32 --tp-sizes 1 --ep-sizes 32"
    (row,) = result(f"{options} --load even.npy", config=DEEPSEEK_V3)["rows"]
    (assumed,) = result(f"{options} --balance 1", config=DEEPSEEK_V3)["rows"]
    assert [row[key] for key in RATES] == pytest.approx([assumed["tokens_per_s_per_device"]] * 3)


def test_each_phase_can_have_its_own_load(result, skewed):
    np.save("even.npy", np.ones((48, 128)))
    prefill, decode = result(f"{skewed} --prefill-load even.npy --disagg --tp-sizes 1 --ep-sizes 8")["rows"]
    assert prefill["balance_unbalanced"] == 1 > 0.8 > decode["balance_unbalanced"]


def test_the_ratio_fills_the_budget_with_whole_instances_within_the_limits(result, skewed):
    best = result(f"{RATIO} --num-devices 50 --tpot-limits 20 {skewed}")["rows"][0]
    prefills, decodes = best["prefill_instances"], best["decode_instances"]
    assert best["phase"] == "ratio" and best["tpot_ms"] <= 20
    assert 44 < best["num_devices"] == 2 * prefills + 4 * decodes <= 50
    served = min(prefills * best["prefill"]["requests_per_s"], decodes * best["decode"]["requests_per_s"])
    assert best["tokens_per_s_per_device"] == pytest.approx(served * 512 / 50)
    assert best[RATES[0]] < best[RATES[1]] <= best[RATES[2]]


def test_msmodelings_options_are_accepted(cli, tmp_path):
    options = """--device h100 a2 --num-devices 8 --tp-sizes --ep-sizes 4 8 --moe-dp-sizes 1 --batch-range 2 6
        --input-length 64 --output-length 8 --ttft-limits inf --num-mtp-tokens 2 --mtp-acceptance-rate 0.8 0.5
        --prefix-cache-hit-rate 0.5 --serving-cost 1 --reserved-memory-gb 5 --quantize-linear-action W8A8_DYNAMIC
        --quantize-attention-action INT8 --concurrency-search-strategy linear_exponential --compile --log-level error
        --max-batched-tokens 4096 --dump-original-results --json --device h20"""
    status, out, _ = cli("size", *options.split(), write_config(tmp_path, QWEN3_30B))
    found = json.loads(out)
    seen = {key: {row[key] for row in found["rows"]} for key in ("device", "tp", "ep", "batch_size")}
    assert status == 0 and found["model"]["kv_bytes_per_token"] == 98_304 // 2
    assert seen == {"device": {"h100", "a2", "h20"}, "tp": {1, 2, 4, 8}, "ep": {4, 8}, "batch_size": {2, 3, 4, 5, 6}}


@pytest.mark.parametrize(("devices", "link"), [(8, "node_gb_per_s"), (16, "network_gb_per_s")])
def test_a_measured_bandwidth_replaces_the_slowest_link(result, tmp_path, devices, link):
    write_bandwidth("measured.json", 4e9)
    (tmp_path / "slow.yaml").write_text(f"base: h100\n{link}: 5")  # 4 GB/s at its share of peak
    options = f"--num-devices {devices} --tp-sizes 1 --ep-sizes {devices}"
    measured, profile, stock = (
        result(f"{options} {more}")["rows"][0]["tokens_per_s"]
        for more in ("--bandwidth measured.json", "--device slow.yaml", "")
    )
    assert measured == pytest.approx(profile) and measured < stock / 2


def test_the_table_the_csv_and_the_plot_show_the_same_search(size, result, skewed, tmp_path):
    options = f"{skewed} --tp-sizes 1 --ep-sizes 4 8 --disagg --tpot-limits 20"
    status, out, _ = size(f"{options} --csv rows.csv --plot curves.svg")
    rows = result(options)["rows"]
    assert status == 0 and all(f"{row[key]:,.0f}" in out for row in rows for key in RATES)
    with open("rows.csv") as file:
        assert [float(line[RATES[1]]) for line in csv.DictReader(file)] == [row[RATES[1]] for row in rows]
    assert all(label in (tmp_path / "curves.svg").read_text() for label in (rows[0]["parallel"], "no balancing"))


@pytest.mark.parametrize(
    ("options", "limit", "words"),
    [
        ("--num-devices 8", "memory", "GiB"),
        ("--num-devices 16 --tpot-limits 2", "tpot", "--tpot-limits"),
        ("--num-devices 16 --ttft-limits 10", "ttft", "--ttft-limits"),
    ],
)
def test_when_nothing_fits_the_binding_limit_and_its_margin_are_named(size, options, limit, words):
    status, out, _ = size(f"{options} --moe-dp-sizes 1 --json", config=DEEPSEEK_V3)
    found = json.loads(out)
    (closest,) = found["nothing_fits"]
    assert (status, found["rows"], closest["limit"]) == (1, [], limit)
    assert closest["needed"] == min(row["needed"] for row in found["rejected"] if row["limit"] == limit)
    _, out, _ = size(f"{options} --moe-dp-sizes 1", config=DEEPSEEK_V3)
    assert words in out and f"{closest['needed'] / closest['allowed'] - 1:,.0%} over" in out


def test_jobs_do_not_change_the_answer(result):
    assert result("--tp-sizes 1 --jobs 2") == result("--tp-sizes 1")


def test_a_dead_process_loses_nothing(result, monkeypatch):
    def dying(workers, mp_context):
        return ProcessPoolExecutor(1, mp_context, initializer=os._exit, initargs=(1,))

    monkeypatch.setattr(_search, "ProcessPoolExecutor", dying)
    found = result("--tp-sizes 1 --jobs 2")
    assert found["rows"] == result("--tp-sizes 1")["rows"] and "died" in found["notes"][0]


def test_one_layouts_failure_is_reported_and_the_rest_survive(result, monkeypatch):
    price = _search.best_row
    monkeypatch.setattr(_search, "best_row", lambda first, *rest: 1 / (first.parallel.ep - 8) and price(first, *rest))
    found = result("--tp-sizes 1")
    assert {row["ep"] for row in found["rows"]} == {1, 2, 4} and "ZeroDivisionError" in found["notes"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--device b300", "unknown device 'b300'. Choose from a2, "),
        ("--device", "--device is missing"),
        ("--tp-sizes 16", "devices is 8. On 8 devices, choose from 1, 2, 4, 8."),
        ("--tp-sizes 3", "TP 3 does not divide the 8 devices"),
        ("--num-devices 24 --tp-sizes 3", "32 attention heads"),
        ("--ep-sizes 0", "--ep-sizes 0 is impossible"),
        ("--ep-sizes 8 --moe-dp-sizes 2", "EP x MoE-DP can be 1x1"),
        ("--ep-sizes four", "expected whole numbers"),
        ("--spare-slots -1", "Choose from 0 to 127"),
        ("--num-devices 0", "has 1 to"),
        ("--device a3 --num-devices 1024", "a3 has 1 to 768"),
        ("--input-length 0", "--input-length is 0"),
        ("--tpot-limits nan", "--tpot-limits is nan"),
        ("--batch-range 8 4", "MAX or MIN MAX"),
        ("--prefix-cache-hit-rate 1", "below 1"),
        ("--num-mtp-tokens 5", "a rate for each of 5"),
        ("--quantize-linear-action W3", "Choose from DISABLED"),
        ("--load load.npy --balance 0.5", "one of the two"),
        ("--balance 80", "--balance is 80"),
        ("--plot curves.gif", "Choose from .png"),
        ("--csv missing/rows.csv", "cannot write"),
        ("--image-height 512", "images are not priced"),
        ("--jobs 0", "--jobs is 0"),
        ("--ratio", "needs --prefill-devices-per-instance"),
        (f"{RATIO} --disagg", "two modes"),
        (f"{RATIO} --num-devices 5", "take 6"),
    ],
)
def test_bad_input_names_the_cause_and_the_choices(size, options, message):
    status, out, err = size(options)
    assert (status, out) == (2, "") and message in err


@pytest.mark.parametrize(
    ("shape", "cause"),
    [((48, 128), "128 experts, not 256"), ((48, 256), "has 58 of 256"), ((62, 256), "has 58 of 256")],
)
def test_another_models_load_is_refused(size, shape, cause):
    np.save("load.npy", np.full(shape, 5))
    status, _, err = size("--load load.npy", config=DEEPSEEK_V3)
    assert status == 2 and cause in err


def test_the_model_tells_how_many_experts_a_log_of_ids_has(result, tmp_path):
    (tmp_path / "ids.jsonl").write_text((json.dumps({"layers": [list(range(8))] * 48}) + "\n") * 4)
    (row,) = result("--load ids.jsonl --tp-sizes 1 --ep-sizes 8 --spare-slots 0")["rows"]
    assert row["balance_unbalanced"] == 1 / 8


@pytest.mark.parametrize("name", ["config.json", "load.npy"])
def test_an_input_is_not_overwritten(size, skewed, tmp_path, name):
    status, _, err = size(f"{skewed} --csv {name}")
    assert status == 2 and "also an input" in err and b"phase" not in (tmp_path / name).read_bytes()


def test_replicas_of_the_experts_do_not_speed_up_a_single_token(result):
    def experts_ms(devices):
        (row,) = result(f"--num-devices {devices} {alone} --tp-sizes {devices} --moe-dp-sizes {devices}")["rows"]
        return row["steps"]["decode"]["ms_by_part"]["experts"]

    alone = "--batch-range 1 --ep-sizes 1"
    assert experts_ms(8) == pytest.approx(experts_ms(1))


def test_newer_spellings_of_msmodeling_are_accepted(result):
    layout = "--tp-sizes 1 --ep-sizes 8 --num-mtp-tokens 2"
    newer = result(f"{layout} --devices h20 a2 --mtp-acceptance-rates 0.5 0.1 --mxfp4-group-size 32")
    assert newer == result(f"{layout} --device h20 a2 --mtp-acceptance-rate 0.5 0.1")
