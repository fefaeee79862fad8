"""Adding up the ranks' reports of one window. Each is added as it comes, so the last one costs no more than any."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from eplb.core import InvalidArgumentError, check_layout
from eplb.wire import Report

MAX_OPEN_WINDOWS = 8
_NOTHING = np.empty(0)


def without_arrays(report: Report) -> Report:
    return replace(report, total=_NOTHING, samples=_NOTHING, layout=_NOTHING)


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)[:8]))}{more}"


class Window:
    def __init__(self, first: Report, now: float) -> None:
        self.opened = now
        self.first = first
        self.number, self.instance, self.version = first.window, first.instance, first.version
        self.layout = first.layout
        self.layers, self.ranks, self.slots = first.layout.shape
        self.experts = first.total.shape[1]
        self.reports: dict[int, Report] = {}
        self.problem = ""  # why this window cannot be used
        self._total = np.zeros(first.total.shape)
        self._samples = np.zeros(first.samples.shape)
        try:
            check_layout(first.layout, self.experts)
        except InvalidArgumentError as error:
            self.problem = f"rank {first.rank} reports an impossible layout: {error}"

    def add(self, report: Report) -> None:
        self.reports[report.rank] = without_arrays(report)
        self.problem = self.problem or self._disagreement(report)
        if not self.problem:
            self._total += report.total
            self._samples += report.samples

    def _disagreement(self, report: Report) -> str:
        both = f"ranks {self.first.rank} and {report.rank}"
        ours = (self._samples.shape, self.layout.shape, self.first.mode)
        theirs = (report.samples.shape, report.layout.shape, report.mode)
        if ours != theirs:
            return (
                f"{both} disagree on (samples, layout, mode): {ours} against {theirs}. "
                "Attach every rank of a job with the same model and settings."
            )
        if report.version != self.version or not np.array_equal(report.layout, self.layout):
            return (
                f"{both} serve different layouts (versions {self.version} and {report.version}) in window "
                f"{self.number}, so their outputs may be wrong. Restart the engine."
            )
        return ""

    @property
    def missing(self) -> list[int]:
        return [rank for rank in range(self.ranks) if rank not in self.reports]

    @property
    def pending_plans(self) -> set[int]:
        return {report.pending_plan for report in self.reports.values()}

    def most(self, name: str) -> float:
        """The largest value of a report's field: the slowest rank sets the pace."""
        return max(getattr(report, name) for report in self.reports.values())

    @cached_property
    def total(self) -> np.ndarray:
        """`[layers, experts]` tokens in the whole window."""
        return self._total / self._counted_by

    @cached_property
    def steps(self) -> np.ndarray:
        """`[steps, layers, experts]`: the sampled steps that had tokens, or else the average step."""
        busy = self._samples[self._samples.any((1, 2))]
        return busy / self._counted_by if len(busy) else self.total[None] / max(self.most("steps"), 1)

    @property
    def _counted_by(self) -> int:
        return self.ranks if self.first.mode == "ag" else 1


class Windows:
    """The few windows that some ranks have reported and others not yet."""

    def __init__(self) -> None:
        self.open: dict[tuple[int, int], Window] = {}
        self.last: Window | None = None  # the newest that all ranks reported
        self.completed = 0
        self.abandoned = 0
        self.stale_reports = 0

    def add(self, report: Report, now: float) -> None:
        key = (report.instance, report.window)
        window = self.open.get(key)
        over = self.last and report.instance == self.last.instance and report.window <= self.last.number
        if over or (window and report.rank in window.reports):
            self.stale_reports += 1
            return
        if window is None:
            if len(self.open) == MAX_OPEN_WINDOWS:
                self._abandon(next(iter(self.open)))
            window = self.open[key] = Window(report, now)
        window.add(report)
        if len(window.reports) >= window.ranks:
            self.last = self.open.pop(key)
            self.completed += 1
            for other in [other for other in self.open if other[0] != report.instance or other < key]:
                self._abandon(other)

    def _abandon(self, key: tuple[int, int]) -> None:
        del self.open[key]
        self.abandoned += 1
