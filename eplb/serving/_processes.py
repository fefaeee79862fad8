"""Rank processes on this machine. They end with their parent, however it ends, and use no file."""

import json
import os
import queue
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from pkgutil import resolve_name
from typing import IO, Any

from eplb.core import EplbError, RankError

# The parent's path, or a checkout in the working directory could shadow the installed package.
# Ctrl-C is for the parent, which then stops the ranks.
_BOOT = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[1:]; "
    "from eplb.serving._processes import rank_main; rank_main()"
)


Events = queue.SimpleQueue[tuple[int, str, Any]]  # a process's number, and the kind and value of what it said


def start_rank(number: int, descriptors: list[int], events: Events) -> "subprocess.Popen[str]":
    loopback = socket.if_nameindex()[0][1]
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    process = subprocess.Popen(
        [sys.executable, "-c", _BOOT, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**defaults, **os.environ, "LOCAL_RANK": str(number)},
        pass_fds=descriptors,
        text=True,
    )
    threading.Thread(target=_listen, args=(number, process.stdout, events), daemon=True).start()
    return process


def _listen(number: int, lines: IO[str], events: Events) -> None:
    with lines, suppress(ValueError):  # a killed rank may leave half a line
        for line in lines:
            kind, value = json.loads(line)
            events.put((number, kind, value))
    events.put((number, "ended", None))


def stop_ranks(processes: "list[subprocess.Popen[str]]") -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()
        with suppress(BrokenPipeError):
            process.stdin.close()  # type: ignore[union-attr]


class RankProcesses:
    """The ranks start to import torch at once, and wait for `run`."""

    def __init__(self, ranks: int, device: str) -> None:
        self._ranks, self._device = ranks, device
        self._processes: list[subprocess.Popen[str]] = []
        self._events = Events()

    def __enter__(self) -> "RankProcesses":
        # Bound here, because torch's store would listen on every address.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._store = {"port": listener.getsockname()[1], "descriptor": listener.fileno()}
            for rank in range(self._ranks):
                self._processes.append(start_rank(rank, [listener.fileno()] if rank == 0 else [], self._events))
        return self

    def run(self, entry: str, arguments: dict[str, Any], progress: Callable[[Any], None]) -> list[Any]:
        """Call "module:function" with `arguments` and `progress` on every rank; returns the results by rank."""
        for rank, process in enumerate(self._processes):
            order = {"entry": entry, "arguments": arguments, "rank": rank, "ranks": self._ranks, "device": self._device}
            with suppress(BrokenPipeError):  # its end is reported below
                print(json.dumps(order | self._store), file=process.stdin, flush=True)
        results: dict[int, Any] = {}
        while len(results) < self._ranks:
            rank, kind, value = self._events.get()
            if kind == "progress":
                progress(value)
            elif kind == "result":
                results[rank] = value
            elif kind == "refused":
                raise EplbError(value)
            elif rank not in results:
                raise RankError(self._explain(rank, value))
        return [results[rank] for rank in range(self._ranks)]

    def _explain(self, rank: int, crash: str | None) -> str:
        # A rank that dies takes the others' collectives with it, and their errors may come in first.
        with suppress(subprocess.TimeoutExpired):
            self._processes[rank].wait(0.2)
        for other, process in enumerate(self._processes):
            if status := process.poll():
                cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
                return f"rank {other} {cause}." + (" It may have run out of memory." if status == -9 else "")
        return f"rank {rank} failed:\n{crash}"

    def __exit__(self, *_: object) -> None:
        stop_ranks(self._processes)


def rank_main() -> None:
    # Libraries print to standard output, so the parent's pipe gets another descriptor.
    events = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    orders: queue.SimpleQueue[str] = queue.SimpleQueue()

    def follow_parent() -> None:
        for line in sys.stdin:
            orders.put(line)
        os._exit(1)

    def send(kind: str, value: Any) -> None:
        print(json.dumps([kind, value]), file=events, flush=True)

    parent = threading.Thread(target=follow_parent, daemon=True)
    parent.start()
    try:
        from eplb.serving.rank import bound_store, joined

        order = json.loads(orders.get())
        if order.get("elastic"):  # it joins its groups by itself
            send("result", resolve_name(order["entry"])(**order["arguments"], orders=orders, send=send))
            parent.join()
        rank, ranks = order["rank"], order["ranks"]
        store = bound_store("127.0.0.1", order["port"], rank, ranks, order["descriptor"] if rank == 0 else None)
        with joined(order["device"], rank, ranks, store):
            entry = resolve_name(order["entry"])
            send("result", entry(**order["arguments"], progress=lambda event: send("progress", event)))
            parent.join()  # leaving early would break the collectives of ranks that are still at work
    except EplbError as error:
        send("refused", str(error))
    except Exception:
        send("crashed", traceback.format_exc())
    parent.join()
