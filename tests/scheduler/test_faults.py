"""Real processes on loopback. Starting them is most of the cost, so one group of ranks goes through many faults."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from fault_ranks import RANKS, ServingRanks
from scheduler_kit import KEY, SchedulerProcess, eventually

from eplb.scheduler import get_manager_client
from eplb.wire._transport import parse_address

# A real scheduler, except that it dies once rank 0 alone has taken its first plan.
DIES_BETWEEN_TWO_SENDS = """
import os, time
from eplb.cli import main
from eplb.scheduler._runner import Runner

def send_one_and_die(runner, plan):
    runner.sessions[0].instructions.put(plan)
    while runner.sessions[0].instructions.qsize():
        time.sleep(0.01)
    time.sleep(0.2)
    os.kill(os.getpid(), 9)

Runner._broadcast = send_one_and_die
main()
"""


@pytest.fixture
def free_port(start_daemon):
    with start_daemon() as daemon:
        return parse_address(daemon.address)[1]


def job_status(address):
    return get_manager_client(address, KEY).control("status")["jobs"]["default"]


def test_ranks_serve_and_balance_through_every_fault_of_the_scheduler(free_port, tmp_path):
    with closing(ServingRanks(f"127.0.0.1:{free_port}", tmp_path)) as engine:
        engine.keep_serving()
        assert "cannot reach the scheduler" in engine.ranks[0]["last_error"]

        command = [sys.executable, "-c", DIES_BETWEEN_TWO_SENDS, "scheduler", "--port", str(free_port)]
        assert subprocess.run(command, timeout=200).returncode == -signal.SIGKILL
        eventually(lambda: engine.ranks[0]["plan_pending"])
        engine.keep_their_layout()
        assert [engine.ranks[rank]["plan_pending"] for rank in range(RANKS)] == [True, False, False]
        assert engine.least("version") == 0

        with SchedulerProcess(tmp_path / "log", port=free_port) as scheduler:
            engine.keep_balancing()

            scheduler.process.send_signal(signal.SIGSTOP)
            end = engine.order("slow", 0)  # spares the processor while the ranks' deadline runs out
            eventually(lambda: engine.least("steps") and not any(s["connected"] for s in engine.ranks.values()))
            end()
            engine.keep_their_layout()
            scheduler.process.send_signal(signal.SIGCONT)
            engine.keep_balancing()

            scheduler.kill()
            engine.keep_their_layout()

        with SchedulerProcess(tmp_path / "log", port=free_port) as scheduler:
            committed = engine.least("plans_committed")
            engine.keep_balancing()
            eventually(lambda: job_status(scheduler.address)["plans_committed"] > committed)


def test_each_fault_of_a_rank_is_named_and_the_last_good_layout_stays(tmp_path):
    def named(words):
        eventually(lambda: words in job_status(scheduler.address)["reason"] and words in scheduler.output)

    with SchedulerProcess(tmp_path / "log", "--silent-seconds", 1) as scheduler:
        with closing(ServingRanks(scheduler.address, tmp_path)) as engine:
            engine.keep_serving()
            end = engine.order("slow", 0)
            engine.keep_balancing()
            end()

            end = engine.order("failed-copy", 1)
            eventually(lambda: "on fire" in job_status(scheduler.address)["ranks"][1]["last_error"])
            named("rank 1: staging failed")
            engine.keep_their_layout()
            end()
            engine.keep_balancing()

            end = engine.order("stuck-thread", 2)
            named("rank 2: not reporting")
            engine.keep_their_layout()
            end()
            engine.keep_balancing()

            os.kill(engine.ranks[1]["pid"], signal.SIGSTOP)
            named("rank 1: connected but silent")
            os.kill(engine.ranks[1]["pid"], signal.SIGCONT)
            engine.keep_balancing()

            end = engine.order("dead-thread", 0)
            named("rank 0: stopped balancing: its daemon thread failed")
            engine.keep_their_layout()
            end()

            os.kill(engine.ranks[2]["pid"], signal.SIGKILL)
            eventually(lambda: job_status(scheduler.address)["ranks"][2]["state"] == "absent")
            eventually(lambda: "rank 2 disconnected" in scheduler.output)

        with closing(ServingRanks(scheduler.address, tmp_path)) as engine:
            engine.keep_balancing()
            eventually(lambda: job_status(scheduler.address)["healthy"])
            assert "rank 2 was restarted" in scheduler.output


@pytest.mark.slow
def test_eplb_run_balances_with_a_scheduler_that_starts_late_and_restarts(free_port, start_daemon, tmp_path):
    def planned(daemon):
        assert run.poll() is None, log.read_text()
        return any(job["decisions"]["planned"] for job in daemon.jobs.status()["jobs"].values())

    log = tmp_path / "log"
    flags = f"run --ranks 2 --steps 600 --scheduler 127.0.0.1:{free_port} --json".split()
    with log.open("w") as file:
        run = subprocess.Popen([sys.executable, "-m", "eplb", *flags], stdout=subprocess.PIPE, stderr=file)
    try:
        eventually(lambda: "cannot reach the scheduler" in log.read_text(), 200)
        with start_daemon(free_port) as first:
            eventually(lambda: planned(first) and first.jobs.status()["plans_committed"])
        second = start_daemon(free_port)
        eventually(lambda: planned(second))
        result = json.loads(run.communicate(timeout=200)[0])
    finally:
        run.kill()
    assert result["plans_committed"] >= 2 and result["layouts_agree"] and result["max_abs_error"] <= 1e-4
