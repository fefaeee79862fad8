"""The main function of an embedded scheduler's process."""

import os
import select
import signal
import socket
import threading
from contextlib import suppress

from eplb.core import EplbError
from eplb.scheduler._daemon import Daemon, prepare_process
from eplb.scheduler._logs import set_up_logging
from eplb.scheduler._options import Options
from eplb.wire import Connection


def main(descriptor: int, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    line = Connection(socket.socket(fileno=descriptor))
    ready, orphaned = threading.Event(), threading.Event()
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError):
        config = line.recv()
        threading.Thread(target=_watch, args=(descriptor, parent, ready, orphaned), daemon=True).start()
        try:
            options = Options.from_keywords(config["options"])
            set_up_logging(options, embedded=True)
            daemon = Daemon((config["host"], config["port"]), config["key"], options)
        except EplbError as error:
            line.send(error)
            return
        with daemon:
            prepare_process()
            ready.set()
            line.send({"address": daemon.address, "metrics_address": daemon.metrics_address})
            orphaned.wait()
    # Unloading numba takes longer than all the rest, and the engine is waiting.
    os._exit(0)


def _watch(descriptor: int, parent: int, ready: threading.Event, orphaned: threading.Event) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    # The line closes when the parent dies, unless a fork of the parent holds it open.
    while not poller.poll(250) and os.getppid() == parent:
        pass
    orphaned.set()
    if not ready.is_set():
        os._exit(0)  # still compiling, with nothing to save
