"""Prometheus metrics and the health endpoint. Series are labelled by job and by fixed words, never by rank."""

import json
import selectors
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from operator import itemgetter
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from eplb.scheduler._listener import Conversation, when_ready
from eplb.scheduler._roster import STATES

Status = dict[str, Any]

_MAX_REQUEST_BYTES = 8192
_GAUGES = {
    "world_size": "Ranks that the job has.",
    "ranks_connected": "Ranks that are connected.",
    "healthy": "1 while the job is balancing or has a reason not to.",
    "paused": "1 while an operator has paused the job.",
    "layout_version": "Commits since the ranks started.",
    "balance_observed": "Mean over peak rank load in the last window, with steps weighted by their time.",
    "balance_predicted": "The balance that the last plan predicted.",
    "balance_bound": "No layout balances the last window better than this.",
    "planner_seconds": "The time that the last plan took.",
    "gain_predicted": "The gain that the last checked plan predicted.",
    "gain_observed": "The gain of that plan on a later window.",
    "saved_share": "The share of expert time that the live layout saves, against the first one.",
    "seconds_saved": "Expert time saved so far, against the first layout. It can fall.",
}
_COUNTERS = {
    "plans_committed": "Plans that the ranks carried out.",
    "experts_moved": "Experts that arrived on a rank.",
    "bytes_moved": "Bytes of the experts that were moved.",
    "regroups": "Times that the job went on with other ranks.",
    "windows_completed": "Windows that all ranks reported.",
    "windows_abandoned": "Windows that some rank never reported.",
    "stale_reports": "Reports that were late or repeated.",
    "bad_messages": "Messages that were malformed or past a limit.",
}


def _states(job: Status) -> dict[str, int]:
    counts = Counter(rank["state"] for rank in job["ranks"])
    return {state: counts[state] for state in STATES}


def _marks(job: Status) -> dict[str, int]:
    marked = {"drained": job["drained"], "draining": job["draining"], "slow": job["slow_ranks"]}
    return {mark: len(ranks) for mark, ranks in marked.items() if ranks}


def _irreplaceable(job: Status) -> dict[str, int]:
    if not (survives := job["survives"]):
        return {}
    return {unit: survives[f"of_{unit}s"] - len(survives[f"{unit}s"]) for unit in ("rank", "node")}


def _problems(job: Status) -> dict[str, int]:
    return dict.fromkeys(job["problems"], 1)


def _rule(job: Status) -> dict[str, int]:
    return {job["dispatch"]: 1} if job["dispatch"] else {}


# The kind of series, its name, its second label, its meaning, and how to read a value for each word of that label.
_LABELLED: list[tuple[Any, str, str, str, Callable[[Status], Mapping[str, float]]]] = [
    (CounterMetricFamily, "decisions", "decision", "Decisions by kind.", itemgetter("decisions")),
    (GaugeMetricFamily, "ranks", "state", "Ranks by state.", _states),
    (GaugeMetricFamily, "ranks_marked", "mark", "Ranks that are drained, draining or slow, if any.", _marks),
    (GaugeMetricFamily, "problem", "kind", "1 for each cause of ill health, while it lasts.", _problems),
    (GaugeMetricFamily, "irreplaceable", "unit", "Ranks or nodes with the only copy of an expert.", _irreplaceable),
    (GaugeMetricFamily, "dispatch_info", "rule", "The replica rule that plans are made for.", _rule),
    (GaugeMetricFamily, "phase_balance", "phase", "Balance in one phase.", itemgetter("balance_by_phase")),
    (GaugeMetricFamily, "phase_time_share", "phase", "A phase's share of expert time.", itemgetter("time_by_phase")),
]


class Monitor:
    """Answers `/metrics` and `/health`. It needs no key, so it tells no reasons and changes nothing."""

    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield GaugeMetricFamily("eplb_connections", "Open connections that hold a key.", status["connections"])
        yield CounterMetricFamily("eplb_refused_connections", "Connections turned away.", status["refused"])
        jobs = status["jobs"]
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning in table.items():
                family = kind(f"eplb_{name}", meaning, labels=["pool"])
                for job, values in jobs.items():
                    if values[name] is not None:
                        family.add_metric([job], values[name])
                yield family
        for kind, name, label, meaning, read in _LABELLED:
            family = kind(f"eplb_{name}", meaning, labels=["pool", label])
            for job, values in jobs.items():
                for word, value in read(values).items():
                    family.add_metric([job, word], value)
            yield family

    def converse(self, sock: socket.socket) -> Conversation:
        # Not http.server, which gives each silent health check a thread with no deadline.
        request = b""
        while b"\r\n\r\n" not in request and b"\n\n" not in request:
            part = yield from when_ready(lambda: sock.recv(_MAX_REQUEST_BYTES))
            request += part
            if not part or len(request) > _MAX_REQUEST_BYTES:
                return False
        method, target, *_ = (*request.split(), b"", b"")
        code, kind, body = self._page(target.partition(b"?")[0])
        head = f"HTTP/1.0 {code.value} {code.phrase}\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
        reply = bytearray(head.encode() + (b"" if method == b"HEAD" else body))
        while reply:
            del reply[: (yield from when_ready(lambda: sock.send(reply), selectors.EVENT_WRITE))]
        return False

    def _page(self, path: bytes) -> tuple[HTTPStatus, str, bytes]:
        if path == b"/metrics":
            return HTTPStatus.OK, "text/plain; version=0.0.4; charset=utf-8", generate_latest(self._registry)
        if path in (b"/health", b"/healthz"):
            # A sick rank is no reason to restart the scheduler, so only the scheduler's own state sets the code.
            status = self._status()
            jobs = {name: job["healthy"] for name, job in status["jobs"].items()}
            code = HTTPStatus.OK if status["alive"] else HTTPStatus.SERVICE_UNAVAILABLE
            return code, "application/json", json.dumps({"alive": status["alive"], "jobs": jobs}).encode()
        return HTTPStatus.NOT_FOUND, "text/plain", b"Try /metrics or /health.\n"
