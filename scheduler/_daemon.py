"""Putting the daemon together, and running it until a signal ends it."""

import logging
import resource
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from eplb.scheduler._jobs import Jobs
from eplb.scheduler._listener import Listener
from eplb.scheduler._logs import set_up_logging
from eplb.scheduler._metrics import Monitor
from eplb.scheduler._options import LOG_OPTIONS, Options, option_names
from eplb.scheduler._server import MAX_CONNECTIONS, Server
from eplb.wire import DEFAULT_PORT, Address, format_address, resolve_key

log = logging.getLogger("eplb.scheduler")


class Daemon:
    """Serves from its own threads between construction and `close`."""

    def __init__(self, address: Address, key: bytes, options: Options) -> None:
        self.metrics_address = None
        self._threads: list[threading.Thread] = []
        with ExitStack() as stack:
            self.jobs = Jobs(options)
            stack.callback(self.jobs.close)
            self.server = Server(address, key, self.jobs)
            self.address = format_address(self.server.listener.address)
            self._start(stack, self.server.listener, self.server.serve_forever)
            if options.metrics_port is not None:
                listener = Listener((options.metrics_host, options.metrics_port), what="the metrics endpoint")
                self.metrics_address = format_address(listener.address)
                monitor = Monitor(self._monitored)
                self._start(stack, listener, lambda: listener.run(monitor.converse))
            self._stack = stack.pop_all()

    def _start(self, stack: ExitStack, listener: Listener, run: Callable[[], None]) -> None:
        thread = threading.Thread(target=run, name="eplb-listener", daemon=True)
        thread.start()
        self._threads.append(thread)
        for step in (listener.close, thread.join, listener.stop):
            stack.callback(step)

    def _monitored(self) -> dict[str, Any]:
        threads = self._threads + [runner.thread for runner in list(self.jobs.runners.values())]
        return self.jobs.status() | {
            "alive": all(thread.is_alive() for thread in threads),
            "connections": len(self.server.connections),
            "refused": self.server.refused,
        }

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> "Daemon":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def prepare_process() -> None:
    """Make room for every connection, and load the planner's kernels so that the first plan is as quick as any."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(2 * MAX_CONNECTIONS, hard)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    # Imported here, so that an engine that only starts a child scheduler loads no numba.
    from eplb.planner import warm_up

    warm_up()


def run_scheduler(args: Any) -> None:
    """Serve until SIGTERM or Ctrl-C.

    `args` is a namespace or a mapping with `host`, `port`, `auth_key` and any of the scheduler's options, such as
    the one that MindIE-SD's `get_args()` returns. Other attributes are ignored.
    """
    values = dict(args if isinstance(args, Mapping) else vars(args))
    address = (values.pop("host", None) or "127.0.0.1", values.pop("port", DEFAULT_PORT))
    key = resolve_key(values.pop("auth_key", None))
    if not isinstance(args, Mapping):
        # An engine's namespace has flags of its own, also for its log.
        values = {name: values[name] for name in option_names() if name in values and name not in LOG_OPTIONS}
    options = Options.from_keywords(values)
    if options.verbose or options.log_format:
        set_up_logging(options)
    serve(address, key, options)


@contextmanager
def ending_on(*signals: signal.Signals) -> Iterator[Callable[[], None]]:
    """The first of `signals` raises KeyboardInterrupt. Later ones are ignored, so that they cannot cut a save short.

    Yields the function that starts ignoring them, for a block that ends for another reason.
    """
    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.getsignal(number) for number in signals if main}

    def ignore() -> None:
        for number in previous:
            signal.signal(number, signal.SIG_IGN)

    def end(*_: object) -> None:
        ignore()
        raise KeyboardInterrupt

    for number, handler in previous.items():
        if handler is not signal.SIG_IGN or number is signal.SIGTERM:  # as under nohup
            signal.signal(number, end)
    try:
        yield ignore
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def serve(address: Address, key: bytes, options: Options) -> None:
    """Raises UnsavedError if a recording is lost at the end."""
    with ending_on(signal.SIGTERM, signal.SIGINT, signal.SIGHUP), ExitStack() as stack, suppress(KeyboardInterrupt):
        daemon = stack.enter_context(Daemon(address, key, options))
        if not options.tls_cert and not daemon.address.startswith(("127.", "[::1]")):
            log.warning("other hosts can reach this scheduler, and without --tls-cert its traffic is not protected")
        prepare_process()
        metrics = f", metrics on http://{daemon.metrics_address}/metrics" if daemon.metrics_address else ""
        log.info("listening on %s%s", daemon.address, metrics)
        threading.Event().wait()
    log.info("stopped; the ranks keep their layout")
