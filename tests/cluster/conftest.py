import json
import os
import socket

import pytest


@pytest.fixture
def off_the_network(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("checking a file must not use the network")

    for name in ("socket", "gethostbyname", "getaddrinfo"):
        monkeypatch.setattr(socket, name, refuse)
    for name in [name for name in os.environ if name.startswith(("LWS_", "CONFIG_", "DYNAMIC_EPLB", "EPLB_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def check(cli, off_the_network):
    def run(*args):
        status, out, err = cli("launch", *args, "--check", "--json")
        assert status == 0, err
        return json.loads(out)

    return run
