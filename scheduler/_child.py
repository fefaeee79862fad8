"""The main function of an embedded scheduler's process."""

import logging
import os
import select
import signal
import socket
import threading
from contextlib import ExitStack, suppress

from eplb.core import EplbError
from eplb.scheduler._daemon import Daemon, ending_on, prepare_process
from eplb.scheduler._jobs import UnsavedError
from eplb.scheduler._logs import set_up_logging
from eplb.scheduler._options import Options
from eplb.wire import Connection

log = logging.getLogger("eplb.scheduler")


def main(descriptor: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    line = Connection(socket.socket(fileno=descriptor))
    with ending_on(signal.SIGTERM, signal.SIGHUP) as ignore_signals:
        status = 0
        try:
            with ExitStack() as stack, suppress(KeyboardInterrupt, EOFError, ConnectionError):
                _serve(line, stack, descriptor, parent)
                ignore_signals()
        except UnsavedError as error:
            log.error("%s", error)
            status = 1
            with suppress(OSError):
                line.send(error)
        # Unloading numba takes longer than all the rest, and the engine is waiting.
        os._exit(status)


def _serve(line: Connection, stack: ExitStack, descriptor: int, parent: int) -> None:
    """Until the parent closes the line or dies. The daemon is left on `stack`."""
    ready, orphaned = threading.Event(), threading.Event()
    config = line.recv()
    threading.Thread(target=_watch, args=(descriptor, parent, ready, orphaned), daemon=True).start()
    try:
        options = Options.from_keywords(config["options"])
        set_up_logging(options, embedded=True)
        daemon = stack.enter_context(Daemon((config["host"], config["port"]), config["key"], options))
    except EplbError as error:
        line.send(error)
        return
    prepare_process()
    ready.set()
    line.send({"address": daemon.address, "metrics_address": daemon.metrics_address})
    orphaned.wait()


def _watch(descriptor: int, parent: int, ready: threading.Event, orphaned: threading.Event) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    # The parent writes to the line to say stop. At its death the line closes, unless a fork of it holds a copy.
    while not poller.poll(250) and os.getppid() == parent:
        pass
    orphaned.set()
    if not ready.is_set():
        os._exit(0)  # still compiling, with nothing to save
