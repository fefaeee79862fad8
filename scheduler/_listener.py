"""The door. A peer gets no thread, and none of its bytes are decoded, until it has proven that it holds a key."""

import errno
import logging
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Collection, Generator
from contextlib import suppress
from functools import partial
from typing import TypeVar

from eplb.core import InvalidArgumentError, SchedulerError
from eplb.wire import (
    FAILURE,
    HANDSHAKE_SECONDS,
    HEADER,
    MAX_HANDSHAKE_BYTES,
    WELCOME,
    Address,
    format_address,
    new_challenge,
    proves,
    tune,
)

log = logging.getLogger("eplb.scheduler")

MAX_STRANGERS = 256  # connections that have not proven a key yet; a newer one pushes out the oldest
_BACKLOG = 2048

T = TypeVar("T")
# Yields the selector event that it is waiting for. It keeps the socket by returning True.
Conversation = Generator[int, None, bool]


def bind(address: Address, what: str) -> socket.socket:
    host, port = address
    if not (isinstance(host, str) and isinstance(port, int) and not isinstance(port, bool) and 0 <= port < 65536):
        raise InvalidArgumentError(
            f"{what} cannot listen on {host!r:.60}, port {port!r:.20}. Give a host name, and a port from 0 to 65535."
        )
    try:
        sock = socket.create_server(
            address, family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=_BACKLOG
        )
    except (OSError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            cause = "the port is in use. Stop the program that holds it, or choose another port."
        else:
            cause = f"{error}. Give an address of this machine, and a port that this user may open."
        raise SchedulerError(f"{what} cannot listen on {format_address(address)}: {cause}") from error
    sock.setblocking(False)
    return sock


def server_tls(cert_file: str | None, key_file: str | None) -> ssl.SSLContext | None:
    if not cert_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password, OpenSSL would prompt for one and hang a service.
        context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot use the TLS certificate {cert_file} with the key in {key_file or cert_file}: {error}. "
            "Give a PEM certificate and its unencrypted private key."
        ) from error
    return context


class Listener:
    """Talks to many unknown peers from one thread, within a deadline and a bound on their number."""

    def __init__(self, address: Address, backlog: int = 0, *, what: str = "the scheduler") -> None:
        self._socket = bind(address, what)
        self.address: Address = self._socket.getsockname()[:2]
        self._wake, self._woken = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        self._strangers: dict[socket.socket, tuple[float, Conversation]] = {}

    def run(self, converse: Callable[[socket.socket], Conversation], tls: ssl.SSLContext | None = None) -> None:
        """Hold a conversation with each peer, until `stop`."""
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._selector.register(self._woken, selectors.EVENT_READ)
        while True:
            oldest = next(iter(self._strangers.values()), None)
            for key, _ in self._selector.select(oldest and max(oldest[0] - time.monotonic(), 0)):
                if key.fileobj is self._woken:
                    return
                if key.fileobj is self._socket:
                    self._accept(converse, tls)
                elif key.data in self._strangers:
                    self._advance(key.data)
            for sock, (deadline, _) in list(self._strangers.items()):
                if deadline > time.monotonic() and len(self._strangers) <= MAX_STRANGERS:
                    break
                self._release(sock, close=True)

    def _accept(self, converse: Callable[[socket.socket], Conversation], tls: ssl.SSLContext | None) -> None:
        try:
            sock, _ = self._socket.accept()
            sock.setblocking(False)
            tune(sock)
            if tls:
                sock = tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                log.error("out of file descriptors; raise `ulimit -n`")
                # The peer stays in the backlog, so without a pause this would spin.
                time.sleep(0.5)
            return
        self._strangers[sock] = (time.monotonic() + HANDSHAKE_SECONDS, converse(sock))
        self._selector.register(sock, selectors.EVENT_READ, sock)
        self._advance(sock)

    def _advance(self, sock: socket.socket) -> None:
        try:
            self._selector.modify(sock, next(self._strangers[sock][1]), sock)
        except StopIteration as finished:
            self._release(sock, close=not finished.value)
        except Exception as error:
            if not isinstance(error, OSError | EOFError):
                log.exception("dropped a connection")
            self._release(sock, close=True)

    def _release(self, sock: socket.socket, close: bool) -> None:
        self._selector.unregister(sock)
        del self._strangers[sock]
        if close:
            sock.close()

    def stop(self) -> None:
        self._wake.send(b"\0")

    def close(self) -> None:
        """Call once `run` has returned."""
        self._selector.close()
        for sock in (*self._strangers, self._socket, self._wake, self._woken):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)  # or a fork of this process would keep the port
            sock.close()


def when_ready(operation: Callable[[], T], event: int = selectors.EVENT_READ) -> Generator[int, None, T]:
    """Do a socket operation without blocking."""
    while True:
        try:
            return operation()
        except BlockingIOError:
            yield event
        except ssl.SSLWantReadError:
            yield selectors.EVENT_READ
        except ssl.SSLWantWriteError:
            yield selectors.EVENT_WRITE


def challenge_peer(sock: socket.socket, keys: Collection[bytes]) -> Generator[int, None, bytes | None]:
    """The key that the peer proves it holds, or None."""
    if isinstance(sock, ssl.SSLSocket):
        yield from when_ready(sock.do_handshake)
    challenge = new_challenge()
    sock.sendall(HEADER.pack(len(challenge)) + challenge)
    (size,) = HEADER.unpack((yield from _read(sock, HEADER.size)))
    if size > MAX_HANDSHAKE_BYTES:
        return None
    answer = yield from _read(sock, size)
    key = next((key for key in keys if proves(answer, key, challenge)), None)
    verdict = WELCOME if key else FAILURE
    sock.sendall(HEADER.pack(len(verdict)) + verdict)
    return key


def _read(sock: socket.socket, size: int) -> Generator[int, None, bytes]:
    data = b""
    while len(data) < size:
        if not (part := (yield from when_ready(partial(sock.recv, size - len(data))))):
            raise EOFError
        data += part
    return data
