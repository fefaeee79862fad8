"""The scheduler as a child process of the engine."""

import atexit
import logging
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import Any

import numpy as np

from eplb.core import EplbError, InvalidArgumentError, ProtocolError, SchedulerError
from eplb.scheduler._flags import merge_flags
from eplb.wire import Connection, ScheduleManager, resolve_key

log = logging.getLogger("eplb.scheduler")

_START_SECONDS = 300.0  # the first start on a machine compiles the planner
_STOP_SECONDS = 30.0  # to save a recording
# Not multiprocessing, which would import the engine's main module, and torch with it.
_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from eplb.scheduler._child import main; main(*map(int, sys.argv[1:3]))"


class EmbeddedScheduler:
    """A running scheduler. It ends at `close()`, or with this process however that ends."""

    def __init__(self, host: str, port: int, auth_key: str, options: dict[str, Any]) -> None:
        self.auth_key = auth_key
        self._tls_ca = options.get("tls_cert")
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # Out of the terminal's reach: at Ctrl-C the engine decides when its scheduler goes.
                start_new_session=True,
            )
        self._line = line = Connection(ours)
        self._owner = os.getpid()
        self._closed = False
        atexit.register(self._close_at_exit)
        try:
            line.timeout = _START_SECONDS
            line.send({"host": host, "port": port, "key": resolve_key(auth_key), "options": options})
            answer = line.recv()
        except BaseException as error:
            self._line.interrupt()
            self._close_at_exit()
            if isinstance(error, ProtocolError):
                raise InvalidArgumentError(f"an option of the scheduler is not plain data: {error}") from error
            if isinstance(error, OSError | EOFError):
                raise SchedulerError(f"the scheduler did not start: {error}. See its output above.") from error
            raise
        if isinstance(answer, Exception):
            self.close()
            raise answer
        self.address: str = answer["address"]
        self.metrics_address: str | None = answer["metrics_address"]
        self.pid = self._process.pid

    def status(self) -> dict[str, Any]:
        """What `eplb status --json` prints."""
        tls_ca = self._tls_ca and (os.environ.get("EPLB_TLS_CA") or self._tls_ca)
        return dict(ScheduleManager(self.address, self.auth_key, tls_ca=tls_ca).control("status"))

    def close(self) -> None:
        """End the scheduler. Raises SchedulerError if that lost a recording."""
        atexit.unregister(self._close_at_exit)
        if self._closed or os.getpid() != self._owner:  # a fork of the engine must leave it running
            return
        self._closed = True
        with closing(self._line):
            with suppress(OSError):
                self._line.send(None)
            try:
                status = self._process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
                raise SchedulerError(
                    f"the scheduler did not end within {_STOP_SECONDS:.0f} s and was killed, so a recording may lack "
                    "its last steps. Check the disk that it records to."
                ) from None
            with suppress(EOFError):
                if status == 1 and isinstance(last_words := self._line.recv(), EplbError):
                    raise last_words

    def _close_at_exit(self) -> None:
        try:
            self.close()
        except SchedulerError as error:
            log.error("%s", error)

    def __enter__(self) -> "EmbeddedScheduler":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._close_at_exit()  # the block's own error is the one to raise


def start_scheduler(
    host: str = "127.0.0.1", port: int = 0, auth_key: str | bytes | None = None, **options: Any
) -> EmbeddedScheduler:
    """Start a scheduler in a child process, and return once it is ready to plan.

    Port 0 takes a free port, and without `auth_key` a random key is made; give the result's `address` and `auth_key`
    to the ranks. `options` are the flags of `eplb scheduler` with underscores, and the keywords of `eplb.Planner`.
    """
    given = merge_flags({}, {"auth_key": auth_key, **options})
    auth_key = given.pop("auth_key", None)
    key = secrets.token_hex(32) if auth_key is None else resolve_key(auth_key).decode(errors="surrogateescape")
    return EmbeddedScheduler(host, port, key, _as_in_a_file(given))


def _as_in_a_file(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {"/".join(map(str, k)) if isinstance(k, tuple) else k: _as_in_a_file(v) for k, v in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
