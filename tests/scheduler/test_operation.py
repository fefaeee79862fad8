import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scheduler_kit import KEY, RANKS, STEPS, LinkedEngine, SchedulerProcess, eventually, traffic

import eplb
from eplb.core._errors import InvalidArgumentError, SchedulerError
from eplb.core._layout import arrivals
from eplb.scheduler import _recorder, get_manager_client, start_scheduler
from eplb.wire._protocol import Fault
from eplb.wire._transport import parse_address


@pytest.fixture
def command(cli):
    def run(*args):
        code, out, err = cli(*args, "--json")
        assert code == 0, err
        return json.loads(out)

    return run


def report_and_wait(engine, daemon, job="default", **changes):
    engine.report(**changes)
    eventually(lambda: (window := daemon.jobs.runners[job].job.state.window) and window.number == engine.window)
    daemon.jobs.runners[job].ask(lambda job, now: None)


def fetch(address, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as response:
        return response.read().decode()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_status_says_what_the_scheduler_does_and_why(daemon, cli, command):
    assert "no rank has connected" in cli("status")[1] and command("status")["ranks_connected"] == 0
    with LinkedEngine(daemon.address) as engine:
        assert "waiting for all ranks" in cli("status")[1]
        engine.report()
        engine.commit(engine.plan())
        report_and_wait(engine, daemon, bytes_moved=500_000, experts_moved=2)
        status = command("status")
        job = status["jobs"]["default"]
        assert (status["ranks_connected"], status["plans_committed"], job["layout_version"]) == (RANKS, 1, 1)
        assert job["balance_observed"] > 0.9 and job["gain_observed"] == pytest.approx(job["gain_predicted"], abs=0.05)
        engine.links[3].put(Fault(3, "[bold]no memory"))
        eventually(lambda: not command("status")["healthy"])
        text = cli("status")[1]
        assert "8 experts, 2.0 MB" in text and "rank 3: stopped balancing: [bold]no memory" in text


def test_watch_outlives_the_scheduler(daemon, cli, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    pauses = [lambda: None, daemon.close, interrupt]
    monkeypatch.setattr("eplb.cli._control.sleep", lambda seconds: pauses.pop(0)())
    code, out, err = cli("status", "--watch", "--json")
    assert code == 0 and [json.loads(line)["jobs"] for line in out.splitlines()] == [{}, {}] and "cannot reach" in err


def test_operator_can_pause_rebalance_export_and_roll_back(start_daemon, command, tmp_path):
    daemon, saved = start_daemon(), tmp_path / "layout.json"
    assert command("pause")["paused"]
    with LinkedEngine(daemon.address) as engine:
        start = engine.layout
        report_and_wait(engine, daemon, expert_bytes=1000)
        preview = command("rebalance", "--dry-run")
        assert preview["balance_after"] > preview["balance_before"] and preview["bytes"] == 1000 * preview["moves"]
        assert not preview["sent"] and engine.inboxes[0].empty()
        assert command("rebalance")["sent"]
        engine.commit(engine.plan())
        balanced = engine.layout
        assert arrivals(start, balanced).sum() == preview["moves"]
        report_and_wait(engine, daemon)
        assert command("export", "-o", saved)["layout_version"] == 1
        command("rollback")
        engine.commit(engine.plan())
        assert not arrivals(start, engine.layout).any()
        assert not command("resume")["paused"]
        engine.report()
        assert engine.plan()

    with LinkedEngine(start_daemon(warm_start=str(saved)).address) as engine:
        engine.report(traffic() * 0)
        assert not arrivals(engine.plan().data["layout"], balanced).any()


def test_commands_explain_what_they_cannot_do(daemon, cli, monkeypatch, tmp_path):
    def error(*args):
        code, out, err = cli(*args)
        assert code == 2 and not out
        return err

    assert "no rank has connected" in error("rollback")
    with LinkedEngine(daemon.address, job="a"), LinkedEngine(daemon.address, job="b"):
        assert "--job: a, b" in error("pause") and "no job 'c'" in error("status", "--job", "c")
        assert "not all reported" in error("export", "--job", "a", "-o", tmp_path / "x.json")
    monkeypatch.setenv("EPLB_AUTH_KEY", "another")
    assert "keys differ" in error("status")
    monkeypatch.delenv("EPLB_AUTH_KEY")
    assert "EPLB_AUTH_KEY" in error("status") and "no default" in error("scheduler")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mode", "A2B"], "expected A2A, AG or EX"),
        (["--world_size", "0"], "world_size is 0"),
        (["--record", "missing/load.npz"], "folder"),
        (["--record", "load.csv"], ".npz"),
        (["--warm-start", "missing.json"], "missing.json"),
        (["--options", "missing.yaml"], "missing.yaml"),
        (["--bandwidth", "fast"], "fast"),
        (["--job-key", "decode"], "JOB=FILE"),
        (["--port", "70000"], "0 to 65535"),
        ([], "port is in use"),
    ],
)
def test_scheduler_fails_at_the_start_with_the_cause(daemon, cli, flags, message):
    code, _, err = cli("scheduler", "--port", parse_address(daemon.address)[1], *flags)
    assert code == 2 and message in err


def test_flags_win_over_the_options_file(daemon, cli, monkeypatch, tmp_path):
    served = []
    monkeypatch.setattr("eplb.scheduler.serve", lambda *args: served.append(args))
    (tmp_path / "options.yaml").write_text("max-moves: '5'\nmin_gain: 1e-2\npayback_steps: 9\nobserve_only: true\n")
    (tmp_path / "key").write_text("decode-key\n")
    flags = ["--options", tmp_path / "options.yaml", "--payback-steps", 7, "--job-key", f"decode={tmp_path}/key"]
    assert cli("scheduler", *flags)[0] == 0
    options = served[0][2]
    assert (options.planner, options.payback_steps) == ({"max_moves": 5, "min_gain": 0.01}, 7)
    assert options.observe_only and options.job_keys == {"decode": b"decode-key"}


def test_metrics_do_not_grow_with_the_ranks(start_daemon):
    daemon = start_daemon(metrics_port=0)
    with LinkedEngine(daemon.address, ranks=2, job="a") as a, LinkedEngine(daemon.address, ranks=8, job="b") as b:
        report_and_wait(a, daemon, "a"), report_and_wait(b, daemon, "b")
        families = text_string_to_metric_families(fetch(daemon.metrics_address, "/metrics"))
        samples = [sample for family in families for sample in family.samples]
        series = {job: [sample for sample in samples if sample.labels.get("pool") == job] for job in "ab"}
        assert len(series["a"]) == len(series["b"]) <= 40
        assert {sample.name: sample.value for sample in series["b"]}["eplb_ranks_connected"] == 8
        assert json.loads(fetch(daemon.metrics_address, "/health")) == {"alive": True, "jobs": {"a": True, "b": True}}
        daemon.jobs.runners["a"].close()
        with pytest.raises(urllib.error.HTTPError, match="503"):
            fetch(daemon.metrics_address, "/health")


def test_recording_continues_after_a_restart_is_bounded_and_spares_other_files(start_daemon, tmp_path, monkeypatch):
    monkeypatch.setattr(_recorder, "MAX_STEPS", 2 * STEPS)
    (tmp_path / "load.other.npz").write_text("something else")
    for job, seed in [("default", 0), ("default", 1), ("default", 2), ("other", 3)]:
        daemon = start_daemon(record=str(tmp_path / "load.npz"))
        with LinkedEngine(daemon.address, job=job) as engine:
            report_and_wait(engine, daemon, job, steps=traffic(seed=seed))
        daemon.close()
    expected = np.concatenate([traffic(seed=1), traffic(seed=2)]) * RANKS
    np.testing.assert_array_equal(eplb.formats.read_load(tmp_path / "load.npz"), expected)
    assert (tmp_path / "load.other.npz").read_text() == "something else" and (tmp_path / "load.other-2.npz").exists()


def test_standalone_takes_mindie_flags_and_exits_cleanly_on_sigterm(tmp_path):
    flags = "--world_size 4 --expert_num 16 --block_num 30 --max_move 5 --redundant 1 --mode eX --auth_key flag-secret"
    record = tmp_path / "load.npz"
    with (
        SchedulerProcess(tmp_path / "log", *flags.split(), "--record", record, "-v") as scheduler,
        LinkedEngine(scheduler.address, "flag-secret") as engine,
    ):
        engine.report(traffic())
        engine.plan()
        assert "libtorch" not in Path(f"/proc/{scheduler.process.pid}/maps").read_text()
        scheduler.process.terminate()
        assert scheduler.process.wait(60) == 0
    assert "Traceback" not in scheduler.output and "secret" not in scheduler.output
    np.testing.assert_array_equal(eplb.formats.read_load(record), traffic() * RANKS)


def test_run_scheduler_takes_mindies_namespace(monkeypatch):
    from argparse import Namespace

    served = []
    monkeypatch.setattr("eplb.scheduler._daemon.serve", lambda *args: served.append(args))
    shape = {"world_size": 4, "expert_num": 10, "block_num": 30, "redundant": 0, "mode": "A2A"}
    eplb.scheduler.run_scheduler(Namespace(host="localhost", port=5, auth_key="k", max_move=5, prompt="x", **shape))
    assert served[0][:2] == (("localhost", 5), b"k") and served[0][2].settings == shape


def test_embedded_scheduler_plans_hides_its_key_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with start_scheduler(max_moves=2) as scheduler:
        assert len(scheduler.auth_key) >= 32
        for name in ("cmdline", "environ"):
            assert scheduler.auth_key.encode() not in Path(f"/proc/{scheduler.pid}/{name}").read_bytes()
        os.kill(scheduler.pid, signal.SIGINT)
        with LinkedEngine(scheduler.address, scheduler.auth_key) as engine:
            engine.report()
            assert arrivals(engine.layout, engine.plan().data["layout"]).sum() <= 2
            assert scheduler.status()["ranks_connected"] == RANKS
    assert not is_running(scheduler.pid) and not list(tmp_path.iterdir())


def test_embedded_scheduler_raises_its_errors_in_the_parent():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SchedulerError, match="port is in use"):
        start_scheduler(port=taken.getsockname()[1])
    with pytest.raises(InvalidArgumentError, match="not plain data"):
        start_scheduler(min_gain=object())


def test_embedded_scheduler_dies_with_a_killed_parent_even_if_a_fork_lives_on():
    script = f"""
import os, sys, eplb.scheduler
scheduler = eplb.scheduler.start_scheduler(auth_key={KEY!r})
if os.fork():
    print(scheduler.pid, scheduler.address, "numba" in sys.modules, flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        pid, address, loaded_numba = parent.stdout.readline().decode().split()
        get_manager_client(address, KEY).connect()
        parent.kill()
        eventually(lambda: not is_running(pid))
    assert loaded_numba == "False"
