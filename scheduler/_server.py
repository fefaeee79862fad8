"""The `multiprocessing.managers` server: it admits connections and binds each to the objects that it may call."""

import logging
import secrets
import socket
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing import managers
from typing import Any

from eplb.core import EplbError, InvalidArgumentError, ProtocolError, SchedulerError
from eplb.scheduler._jobs import MAX_JOBS, Control, Jobs, check_scope
from eplb.scheduler._listener import Conversation, Listener, challenge_peer, server_tls
from eplb.scheduler._seats import Claim
from eplb.wire import HANDSHAKE_SECONDS, PROTOCOL_VERSION, Address, Connection, check_job_name, connect, resolve_key

log = logging.getLogger("eplb.scheduler")

MAX_CONNECTIONS = 4096
_HELLO_BYTES = 4096
_COMPLAINT_SECONDS = 10.0

managers.listener_client["eplb-server"] = (Listener, connect)  # type: ignore[attr-defined]


class Server(managers.Server):
    """Of the stock calls only `accept_connection` is left: no client can create objects, list them or shut down."""

    listener: Listener
    id_to_obj: dict[str, Any]

    def __init__(self, address: Address, key: bytes, jobs: Jobs) -> None:
        self._jobs = jobs
        self._tls = server_tls(jobs.options.tls_cert, jobs.options.tls_key)
        self._scopes = _scopes(key, jobs)
        super().__init__({}, address, key, "eplb-server")
        self.stop_event = threading.Event()
        self.connections: set[Connection] = set()
        self.refused = 0
        self._complained = -_COMPLAINT_SECONDS

    def serve_forever(self) -> None:
        self.listener.run(self._admit, self._tls)
        self.stop_event.set()
        for connection in list(self.connections):
            connection.interrupt()

    def _admit(self, sock: socket.socket) -> Conversation:
        peer = sock.getpeername()[0]
        key = yield from challenge_peer(sock, self._scopes)
        if key is None:
            self._refuse(f"refused a connection from {peer}: it has another key, or is not an eplb client")
            return False
        if len(self.connections) >= MAX_CONNECTIONS:
            self._refuse(f"refused a connection from {peer}: the limit is {MAX_CONNECTIONS} connections")
            return False
        connection = Connection(sock)
        self.connections.add(connection)
        try:
            threading.Thread(target=self._attend, args=(connection, key), name="eplb-connection", daemon=True).start()
        except RuntimeError:
            self.connections.discard(connection)
            raise
        return True

    def _refuse(self, message: str) -> None:
        self.refused += 1
        # Anyone who can reach the port can cause this line, so it must not fill the log.
        if time.monotonic() - self._complained >= _COMPLAINT_SECONDS:
            self._complained = time.monotonic()
            log.warning("%s (%d refused so far)", message, self.refused)

    def _attend(self, connection: Connection, key: bytes) -> None:
        with ExitStack() as cleanup, suppress(OSError, EOFError, SystemExit):
            cleanup.callback(self.connections.discard, connection)
            cleanup.callback(connection.close)
            connection.timeout = HANDSHAKE_SECONDS
            try:
                if not connection.answer_challenge(key):
                    return
                welcome = self._greet(connection, self._scopes[key], cleanup)
            except EplbError as error:
                self._refuse(f"refused a client: {error}")
                connection.send(("#ERROR", error))
                return
            connection.send(("#RETURN", welcome))
            connection.timeout = None
            self.serve_client(connection)  # type: ignore[arg-type]

    def _greet(self, connection: Connection, scope: str | None, cleanup: ExitStack) -> dict[str, Any]:
        match connection.recv(_HELLO_BYTES):
            case [None, "accept_connection", [], {"protocol": int(protocol), **hello}]:
                if protocol != PROTOCOL_VERSION:
                    raise SchedulerError(
                        f"the scheduler speaks protocol {PROTOCOL_VERSION} and this client {protocol}. "
                        "Install the same release of eplb on both."
                    )
            case _:
                raise ProtocolError("its first message is not eplb's. Connect with eplb.scheduler.get_manager_client.")

        def expose(target: object, methods: tuple[str, ...]) -> str:
            # Knowing an id is what lets a connection call an object, so ids cannot be guessed or listed.
            ident = secrets.token_hex(16)
            self.id_to_obj[ident] = (target, set(methods), None)
            cleanup.callback(self.id_to_obj.pop, ident)
            return ident

        job = check_job_name(hello.get("job"))
        if hello.get("rank") is None:
            settings = self._jobs.options.of_job(scope or job).settings
            return {"control": expose(Control(self._jobs, scope), Control.EXPOSED), "settings": settings}
        check_scope(scope, job)
        if scope is None and job in self._scopes.values():
            raise SchedulerError(f"refused by the scheduler: job {job} has a key of its own. Give its ranks that key.")
        runner = self._jobs.get_or_start(job)
        seat = runner.claim(connection, Claim.from_hello(hello))
        # A fork of the rank only borrows the seat, which outlasts it.
        cleanup.callback(*((seat.connections.discard, connection) if hello.get("fork") else (runner.release, seat)))
        connection.on_malformed = seat.uploads.put
        return {
            "instructions": expose(seat.instructions, ("get", "put", "qsize")),
            "uploads": expose(seat.uploads, ("put", "qsize", "goodbye")),
        }


def _scopes(key: bytes, jobs: Jobs) -> dict[bytes, str | None]:
    """For each key, the one job that it opens; None for the scheduler's own."""
    job_keys = jobs.options.job_keys
    scopes = {key: None, **{resolve_key(job_key): check_job_name(job) for job, job_key in job_keys.items()}}
    if len(scopes) <= len(job_keys) or len(job_keys) > MAX_JOBS:
        raise InvalidArgumentError(f"give at most {MAX_JOBS} job keys, each unlike the others and the scheduler's.")
    return scopes
