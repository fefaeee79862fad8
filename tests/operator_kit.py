"""Small tools for the tests of commands, state and signals."""

import urllib.request

from scheduler_kit import eventually


def report_and_wait(engine, daemon, job="default", **changes):
    engine.report(**changes)
    eventually(lambda: (window := daemon.jobs.runners[job].job.state.window) and window.number == engine.window)
    daemon.jobs.runners[job].ask(lambda job, now: None)


def status_of(daemon, job="default"):
    return daemon.jobs.status()["jobs"][job]


def die(engine):
    """End the ranks' connections without a goodbye, as kill -9 does."""
    for link in engine.links:
        link._closed.set()
        link._session._drop()


def fetch(address, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as response:
        return response.read().decode()
