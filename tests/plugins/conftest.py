import socket

import pytest
from stand_in_engines import install


@pytest.fixture
def stand_ins(monkeypatch):
    """The runtime plug-ins inside stand-in engines. No scheduler answers, so plans come from the test."""
    with socket.socket() as unused:  # bound but not listening, so that no other program has the port
        unused.bind(("127.0.0.1", 0))
        variables = {"SCHEDULER": f"127.0.0.1:{unused.getsockname()[1]}", "AUTH_KEY": "test", "TIMEOUT": "20"}
        for name, value in (variables | {"INTERVAL": "4"}).items():
            monkeypatch.setenv(f"EPLB_{name}", value)
        install(monkeypatch)
        yield
