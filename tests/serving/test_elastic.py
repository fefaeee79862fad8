"""`eplb run --elastic`."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest


def next_group(run):
    """The processes of the next group that serves."""
    said = []
    for line in run.stderr:
        said.append(line)
        if found := re.search(r"serving on \d+ ranks, processes ([\d ]+)", line):
            return [int(pid) for pid in found[1].split()]
    raise AssertionError("".join(said))


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_ranks_are_killed_and_replaced_while_every_answer_stays_right():
    command = [sys.executable, "-m", "eplb", "run", "--elastic", "--steps", "1000", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            group = next_group(run)
            for victim in (2, 0):  # rank 0 also hosts the store and leads the vote
                os.kill(group.pop(victim), signal.SIGKILL)
                assert next_group(run) == group
                joined = next_group(run)
                assert joined[:3] == group
                group = joined
            summary = json.loads(run.communicate()[0])
        finally:
            run.kill()
    assert (run.returncode, summary["steps"], summary["layouts_agree"]) == (0, 1000, True)
    assert summary["max_abs_error"] <= 1e-4
    assert [change["ranks"] for change in summary["regroups"]] == [3, 4, 3, 4]
    # 4 layers of 11 slots: a newcomer's are all filled, and a loss moves only the experts that have no other copy.
    moved = [change["experts_moved"] for change in summary["regroups"]]
    assert moved[0] < moved[1] == moved[3] == 44 >= moved[2]
    assert min(summary["rank_load_after"]) > 0.7 * max(summary["rank_load_after"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--spare-slots", 1], "5 slots short. Give --spare-slots 3"), (["--source", "peer"], "host store")],
)
def test_a_run_that_could_not_lose_a_rank_is_refused(flags, cause, cli):
    status, _, err = cli("run", "--elastic", *flags)
    assert status == 2
    assert cause in " ".join(err.split())
