import json
from contextlib import ExitStack

import pytest
from scheduler_kit import KEY

from eplb.scheduler import start_daemon as start_in_process
from eplb.scheduler._options import Options
from eplb.scheduler._server import Daemon


@pytest.fixture(scope="session", autouse=True)
def compiled_planner():
    """So that no test's deadline has to allow for the first compile, or its limit on open files."""
    start_in_process(("127.0.0.1", 0), KEY.encode(), Options()).close()


@pytest.fixture
def start_daemon(monkeypatch):
    """Starts daemons inside this process, on real sockets; commands find the last one."""
    monkeypatch.setenv("EPLB_AUTH_KEY", KEY)
    for name in ("EPLB_JOB", "EPLB_TLS_CA"):
        monkeypatch.delenv(name, raising=False)
    with ExitStack() as stack:

        def start(port=0, **options):
            daemon = stack.enter_context(Daemon(("127.0.0.1", port), KEY.encode(), Options.from_keywords(options)))
            monkeypatch.setenv("EPLB_SCHEDULER", daemon.address)
            return daemon

        yield start


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def command(cli):
    """Runs `eplb ARGS --json`, which must succeed, and returns its answer."""

    def run(*args):
        code, out, err = cli(*args, "--json")
        assert code == 0, err
        return json.loads(out)

    return run
