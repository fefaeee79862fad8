from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    from engines import checkpoints

    return cache(lambda kind, seed=0: checkpoints.make(kind, tmp_path_factory.mktemp(kind), seed))


@pytest.fixture
def start(tmp_path):
    """Starts a server for the rest of the test. A failed test shows the end of its output."""
    from engines.servers import serving

    log = tmp_path / "server.log"
    with ExitStack() as stack:
        yield lambda engine, model, flags, **env: stack.enter_context(serving(engine, model, flags, log, **env))
    if log.exists():
        print(log.read_text(errors="replace")[-6000:])
