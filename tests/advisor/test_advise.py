import base64
import itertools
import json
import shlex
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from load_files import save_npz, save_sglang_json, skewed_load
from model_configs import QWEN3_30B, write_config

import eplb
from eplb.advisor import _report
from eplb.advisor._replay import Replay
from eplb.core._layout import contiguous_layout

STEADY = skewed_load(steps=40)
SHIFTING = np.concatenate([skewed_load(steps=20, seed=seed) for seed in range(3)])
EVEN = np.random.default_rng(0).multinomial(4000, np.full(16, 1 / 16), (40, 3))


@pytest.fixture
def advise(cli, tmp_path):
    def advise(counts, *options):
        status, out, err = cli("advise", save_npz(tmp_path / "load.npz", counts), "--ranks", 4, "--json", *options)
        assert status == 0, err
        return json.loads(out)

    return advise


def options(advice, mode):
    return [option for option in advice["options"] if option["mode"] == mode]


@pytest.mark.parametrize(("counts", "verdict"), [(EVEN, "off"), (STEADY, "static"), (SHIFTING, "live")])
def test_verdict_follows_the_traffic(advise, counts, verdict):
    assert advise(counts)["verdict"] == verdict


def test_traffic_that_cannot_be_foreseen_shows_no_gain(advise):
    """Every step is very uneven, so scoring on the steps planned for would show a large one."""
    advice = advise(
        np.concatenate([skewed_load(layers=8, seed=seed) for seed in range(60)]),
        "--intervals",
        1,
        "--spare-slots",
        0,
        "--pause-ms",
        0,
    )
    assert advice["verdict"] == "off" and options(advice, "bound")[0]["gain"] > 0.1


@pytest.mark.parametrize("step", [15, 20, 25])
def test_no_plan_sees_a_step_that_it_is_scored_on(step):
    """Changing `step` and those after it leaves every layout up to and including that step's as it was."""
    changed = SHIFTING.copy()
    changed[step + 1 :] = changed[step + 1 :, :, ::-1]
    changed[step] *= 1000
    pairs = zip(*(Replay(counts, True, 4, spare_slots=[1]).run() for counts in (SHIFTING, changed)), strict=True)
    at = step - 15
    for plain, other in pairs:
        assert other.peaks[:at] == pytest.approx(plain.peaks[:at])
        assert other.peaks[at] == pytest.approx(1000 * plain.peaks[at])
        assert [c for c in other.commits if c.step <= step] == [c for c in plain.commits if c.step <= step]


def test_progress_reaches_its_total():
    replay, ticks = Replay(SHIFTING, True, 4), []
    replay.run(lambda: ticks.append(1))
    assert len(ticks) == replay.plans


def test_balances_are_those_of_the_layouts(advise):
    advice = advise(STEADY, "--spare-slots", 1)
    static = eplb.Planner(4, 5).plan(STEADY[:10]).layout
    assert options(advice, "none")[0]["balance"] == pytest.approx(
        eplb.balance(STEADY[10:], contiguous_layout(3, 16, 4, 4))
    )
    assert options(advice, "static")[0]["balance"] == pytest.approx(eplb.balance(STEADY[10:], static))


def test_nothing_beats_the_bound(advise):
    counts = SHIFTING.copy()
    counts[:, :, 0] *= 30
    advice = advise(counts)
    bounds = {bound["spare_slots"]: bound for bound in options(advice, "bound")}
    assert bounds[0]["balance"] < 0.8
    for option, key in itertools.product(advice["options"], ("balance", "gain")):
        assert option[key] <= bounds[option["spare_slots"]][key] + 1e-9


def test_slow_link_rules_out_live_balancing(advise):
    fast, slow = (advise(SHIFTING, "--expert-bytes", "40MB", "--bandwidth", rate) for rate in ("100GB/s", "100MB/s"))
    assert fast["verdict"] == "live" != slow["verdict"]
    for quick, late in zip(options(fast, "live"), options(slow, "live"), strict=True):
        assert late["migration_seconds"] == pytest.approx(1000 * quick["migration_seconds"])
        assert quick["moves"] / 4 <= late["migration_seconds"] / 0.4 + 1e-6 <= quick["moves"] + 1e-5


def test_memory_comes_from_the_model_and_can_be_capped(advise, tmp_path):
    model = write_config(tmp_path, QWEN3_30B, num_hidden_layers=3, num_experts=16)
    counts = STEADY.copy()
    counts[:, :, 0] += 4000
    best = advise(counts, "--model", model)["recommendation"]
    assert best["memory_bytes"] == best["spare_slots"] * 3 * (3 * 2048 * 768 * 2) > 0
    assert advise(counts, "--model", model, "--max-memory", "1MB")["recommendation"]["spare_slots"] == 0
    assert advise(counts, "--model", model, "--max-memory", "1MB", "--spare-slots", 1)["verdict"] == "off"


def test_totals_say_what_they_cannot_know(advise, cli, tmp_path):
    one = advise(STEADY.sum(0))
    assert not one["held_out"] and not options(one, "live") and "no time axis" in one["unknowns"][0]
    files = [save_sglang_json(tmp_path / f"{n}.json", half) for n, half in enumerate(np.split(STEADY, 2))]
    two = json.loads(cli("advise", *files, "--ranks", 4, "--json")[1])
    assert two["held_out"] and not two["time_axis"] and two["verdict"] == "static"


def test_small_steps_come_with_a_warning(advise):
    assert "reading weights" in " ".join(advise(skewed_load(steps=40, tokens=64))["unknowns"])
    assert "reading weights" not in " ".join(advise(STEADY)["unknowns"])


def test_a_verdict_from_one_step_comes_with_a_warning(advise):
    assert "may be chance" in " ".join(advise(STEADY[:2])["unknowns"])


def test_groups_kept_on_nodes_are_said_and_reach_the_advised_call(advise):
    advice = advise(SHIFTING, "--nodes", 2, "--groups", 4, "--spare-slots", 1, "--intervals", 5)
    assert "--groups 1" in " ".join(advice["assumptions"])
    assert "nodes=2, groups=4" in advice["next_steps"]["eplb's own runtime"]


def test_dense_layers_and_idle_steps_change_nothing(advise):
    assert advise(np.pad(SHIFTING, [(3, 5), (2, 0), (0, 0)])) == advise(SHIFTING)


@pytest.mark.parametrize(("steps", "ranks"), [(2, 4), (7, 3), (8, 1), (9, 16), (9, 20)])
def test_short_traces_and_odd_rank_counts_get_a_verdict(advise, steps, ranks):
    assert advise(STEADY[:steps], "--ranks", ranks)["steps_scored"] == steps - max(steps // 4, 1)


def test_printed_command_makes_the_advised_plan(advise, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    advice = advise(STEADY)
    (command,) = advice["next_steps"].values()
    plan = json.loads(cli(*shlex.split(command)[1:], "--json")[1])
    assert plan["redundant_experts"] == advice["recommendation"]["redundant_experts"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--bandwidth", "25GB/s"], "--model or --expert-bytes"),
        (["--intervals", "30"], "never comes round"),
        (["--intervals", "0"], "whole numbers"),
        (["--spare-slots", "13"], "at most 12"),
        (["--expert-share", "50"], "up to 1"),
        (["--step-ms", "nan"], "--step-ms"),
        (["--report", "absent/report.html"], "missing"),
    ],
)
def test_bad_option_is_refused_with_its_fix(cli, tmp_path, arguments, cause):
    status, out, err = cli("advise", save_npz(tmp_path / "load.npz", STEADY), "--ranks", 4, *arguments)
    assert (status, out) == (2, "") and cause in err


def test_sample_is_installed_and_shows_that_live_balancing_pays(cli):
    status, out, _ = cli("advise", "sample:granite", "--ranks", 8, "--spare-slots", 0, "--intervals", 10)
    assert status == 0 and out.startswith("Balance live")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("counts", [SHIFTING, STEADY[:1]], ids=["steps", "totals"])
def test_report_is_self_contained_with_the_verdict_first_and_names_as_text(cli, tmp_path, counts):
    name = "<script>alert(1)<b x=\"'>&amp;$rows.npz"
    _, out, _ = cli("advise", save_npz(tmp_path / name, counts), "--ranks", 4, "--report", tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert name in page.text and not {"script", "b", "link"} & {tag for tag, _ in page.tags}
    order = [
        out.splitlines()[0],
        "Expert heat",
        "Rank load before and after",
        "Balance over time",
        "Gain against memory",
    ]
    assert sorted(order, key=page.text.rindex) == order
    sources = [attributes["src"] for _, attributes in page.tags if attributes.keys() & {"src", "href"}]
    assert len(sources) == 4
    for source in sources:
        assert ElementTree.fromstring(base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"))).tag.endswith(
            "svg"
        )


def test_report_without_matplotlib_says_so_before_the_replay(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(_report, "find_spec", lambda name: None)
    status, _, err = cli("advise", "unread.npz", "--ranks", 4, "--report", tmp_path / "report.html")
    assert status == 2 and "pip install matplotlib" in err
