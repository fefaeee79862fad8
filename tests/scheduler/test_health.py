"""Healthy means balancing, or having a reason not to."""

import time
from dataclasses import replace

from operator_kit import die, fetch, report_and_wait, status_of
from scheduler_kit import KEY, LinkedEngine, eventually, id_of

from eplb.wire import get_manager_client


def test_a_job_whose_ranks_all_died_is_unhealthy_until_they_return_or_it_is_forgotten(start_daemon, cli, command):
    daemon = start_daemon(metrics_port=0)
    for instance in (1, 2):
        with LinkedEngine(daemon.address, instance=instance) as engine:
            engine.report()
            engine.plan()
            assert command("status")["healthy"] and "still has ranks" in cli("resume", "--forget")[2]
            die(engine)
        eventually(lambda: not status_of(daemon)["ranks_connected"])
        assert not command("status")["healthy"] and "did not close" in status_of(daemon)["reason"]
        assert 'eplb_healthy{pool="default"} 0' in fetch(daemon.metrics_address, "/metrics")
    command("resume", "--forget")
    assert command("status")["healthy"] and "pool=" not in fetch(daemon.metrics_address, "/metrics")


def test_ranks_that_close_are_healthy_all_the_way(daemon):
    with LinkedEngine(daemon.address) as engine:
        report_and_wait(engine, daemon)
        for left in (3, 2, 1, 0):
            engine.links[left].close()
            eventually(lambda left=left: status_of(daemon)["ranks_connected"] == left)
            assert status_of(daemon)["healthy"] and "closed" in status_of(daemon)["reason"]


def test_a_rank_that_died_is_not_missed_once_the_engine_has_restarted_without_it(daemon):
    with LinkedEngine(daemon.address) as engine:
        die(engine)
    with LinkedEngine(daemon.address, ranks=2, instance=2) as engine:
        report_and_wait(engine, daemon)
    eventually(lambda: not status_of(daemon)["ranks_connected"])
    assert status_of(daemon)["healthy"]


def test_a_rank_that_leaves_without_a_goodbye_is_missed(daemon):
    session = get_manager_client(daemon.address, KEY)._session(0, ranks=1)
    eventually(lambda: status_of(daemon)["ranks_connected"])
    session._drop()
    eventually(lambda: [rank["state"] for rank in status_of(daemon)["ranks"]] == ["absent"])
    assert not status_of(daemon)["healthy"]


def test_a_plan_that_does_not_advance_is_unhealthy_but_an_idle_engine_is_not(start_daemon):
    daemon = start_daemon(stalled_seconds=0.05)
    with LinkedEngine(daemon.address) as engine:
        engine.report()
        plan = engine.plan()
        time.sleep(0.1)
        assert status_of(daemon)["healthy"]
        eventually(
            lambda: report_and_wait(engine, daemon, pending_plan=id_of(plan)) or not status_of(daemon)["healthy"]
        )
        assert list(status_of(daemon)["problems"]) == ["stalled"]
        engine.commit(plan)
        report_and_wait(engine, daemon)
        assert status_of(daemon)["healthy"]


def test_ranks_on_different_layouts_are_named_as_a_split(daemon):
    with LinkedEngine(daemon.address) as engine:
        reports = engine.reports()
        reports[2] = replace(reports[2], version=1, layout=engine.layout[:, ::-1])
        for link, report in zip(engine.links, reports, strict=True):
            link.put(report)
        assert "different layouts" in eventually(lambda: status_of(daemon)["problems"].get("split"))


def test_ranks_that_died_while_the_scheduler_was_down_are_missed(start_daemon, tmp_path):
    first = start_daemon(state=str(tmp_path))
    with LinkedEngine(first.address, job="closed"):
        pass
    with LinkedEngine(first.address) as engine:
        report_and_wait(engine, first)
        eventually(lambda: not status_of(first, "closed")["ranks_connected"])
        first.close()
    second = start_daemon(state=str(tmp_path), silent_seconds=0.01)
    assert "not come back" in eventually(lambda: status_of(second)["problems"].get("ranks_lost"))
    assert status_of(second, "closed")["healthy"]
