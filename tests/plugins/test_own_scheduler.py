"""The scheduler that an engine's first rank starts."""

import logging
import re
import socket
import tempfile
from pathlib import Path

from eplb.integrations.plugin import _own_scheduler
from eplb.scheduler import get_manager_client


def test_it_leaves_no_key_on_disk_strips_it_as_ranks_do_and_gives_way_on_its_port(tmp_path, monkeypatch, caplog, cli):
    monkeypatch.setenv("EPLB_AUTH_KEY", "a-long-lived-key\n")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.delattr("os.memfd_create", raising=False)  # as in conda's Python
    caplog.set_level(logging.INFO)
    start = _own_scheduler.start_scheduler
    with socket.socket() as rival:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            monkeypatch.setattr(_own_scheduler, "DEFAULT_PORT", port := probe.getsockname()[1])

        def start_just_too_late(**options):
            if not rival.getsockname()[1]:
                rival.bind(("127.0.0.1", port)), rival.listen()
            return start(**options)

        monkeypatch.setattr(_own_scheduler, "start_scheduler", start_just_too_late)
        own = _own_scheduler.OwnScheduler({}, "127.0.0.1")
    try:
        assert get_manager_client(own.address, None).control("pause")["paused"]
        files = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert files and not [path for path in files if b"a-long-lived-key" in path.read_bytes()]
        monkeypatch.delenv("EPLB_AUTH_KEY")
        command = re.search(r"eplb (status --scheduler \S+ --auth-key-file \S+)", caplog.text)[1].split()
        assert cli(*command)[0] == 0 and Path(command[-1]).stat().st_mode & 0o077 == 0
    finally:
        own.close(60)
