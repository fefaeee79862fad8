"""Adding up the ranks' reports of one window. Each is added as it comes, so the last one costs no more than any."""

from dataclasses import fields, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from eplb.core import InvalidArgumentError, check_layout
from eplb.scheduler._traffic import Traffic
from eplb.wire import PHASES, Report

MAX_OPEN_WINDOWS = 8
_MAX_OPEN_PARTS = 4
_RARE_CELLS = 1 << 22  # of the rare steps that one window keeps
_NO_ARRAYS = {spec.name: np.empty(0) for spec in fields(Report) if spec.type is np.ndarray}


def without_arrays(report: Report) -> Report:
    return replace(report, **_NO_ARRAYS)  # type: ignore[arg-type]


def name_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, sorted(ranks)[:8]))}{more}"


class WindowKey(NamedTuple):
    """Ordered by time within one instance."""

    instance: int
    epoch: int
    number: int
    end: int
    part: str

    @property
    def window(self) -> tuple[int, int, int]:
        return self.instance, self.epoch, self.number

    @property
    def moment(self) -> tuple[int, int, int, int]:
        return *self.window, self.end


class Window:
    def __init__(self, first: Report, now: float) -> None:
        self.opened = now
        self.first = first
        self.key = WindowKey(first.instance, first.epoch, first.window, first.end, first.part)
        self.number, self.instance, self.version, self.part = first.window, first.instance, first.version, first.part
        self.layout = first.layout
        self.layers, self.ranks, self.slots = first.layout.shape
        self.experts = first.total.shape[1]
        self.reports: dict[int, Report] = {}
        self.problem = ""  # why this window cannot be used
        self.split = False  # the problem is that its ranks serve different layouts
        self._total = np.zeros(first.total.shape)
        self._samples = np.zeros(first.samples.shape)
        self._rare: dict[int, np.ndarray] = {}
        self._phase_tokens = np.zeros((1 + len(PHASES), len(first.step_tokens)))
        try:
            self.layout = check_layout(first.layout, self.experts, allow_empty=True)
        except InvalidArgumentError as error:
            self.problem = f"rank {first.rank} reports an impossible layout: {error}"

    def add(self, report: Report) -> None:
        self.reports[report.rank] = without_arrays(report)
        self.problem = self.problem or self._disagreement(report)
        if self.problem:
            return
        self._total += report.total
        self._samples += report.samples
        self._phase_tokens[report.step_phases, np.arange(len(report.step_tokens))] += report.step_tokens
        for index, at in enumerate(report.rare_steps.tolist()):
            if at not in self._rare and len(self._rare) * self._total.size < _RARE_CELLS:
                self._rare[at] = np.zeros_like(self._total)
            if at in self._rare:
                self._rare[at] += report.rare[index]

    def _disagreement(self, report: Report) -> str:
        both = f"ranks {self.first.rank} and {report.rank}"
        ours, theirs = (
            (each.samples.shape, each.layout.shape, each.mode, each.dispatch, len(each.step_tokens))
            for each in (self.first, report)
        )
        if ours != theirs or not np.array_equal(report.sample_steps, self.first.sample_steps):
            return (
                f"{both} disagree on the sampled steps or on (samples, layout, mode, dispatch, interval): {ours} "
                f"against {theirs}. Attach every rank of a job with the same model and settings."
            )
        if report.version != self.version or not np.array_equal(report.layout, self.layout):
            self.split = True
            return (
                f"{both} serve different layouts (versions {self.version} and {report.version}) in window "
                f"{self.number}, so their outputs may be wrong. Restart the engine."
            )
        return ""

    @property
    def complete(self) -> bool:
        return len(self.reports) >= self.ranks

    @property
    def pending_plans(self) -> set[int]:
        return {report.pending_plan for report in self.reports.values()}

    @property
    def members(self) -> tuple[int, ...]:
        return tuple(int(report.member) for _, report in sorted(self.reports.items()))

    @cached_property
    def empty_ranks(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero((self.layout < 0).all((0, 2))).tolist())

    def most(self, name: str) -> float:
        """The largest value of a report's field: the slowest rank sets the pace."""
        return max(getattr(report, name) for report in self.reports.values())

    def usual(self, name: str) -> float:
        """The median of a report's field among the ranks that have measured it, or 0."""
        return float(np.median([value for r in self.reports.values() if (value := getattr(r, name))] or [0.0]))

    @cached_property
    def total(self) -> np.ndarray:
        """`[layers, experts]` tokens in the whole window."""
        return self._total / self._counted_by

    @cached_property
    def busy(self) -> bool:
        return bool(self._total.any())

    @cached_property
    def traffic(self) -> Traffic:
        samples = self._samples / self._counted_by
        if not (self.busy and self._phase_tokens.any()):
            return Traffic.from_samples(self.total, samples, int(max(self.most("steps"), 1)))
        sampled = dict(zip(self.first.sample_steps.tolist(), samples, strict=True))
        rare = {at: step / self._counted_by for at, step in self._rare.items()}
        return Traffic.from_steps(self.total, sampled, rare, self._phase_tokens / self._counted_by)

    @property
    def _counted_by(self) -> int:
        return self.ranks if self.first.mode == "ag" else 1


class Windows:
    """The few windows that some ranks have reported and others not yet."""

    def __init__(self) -> None:
        self.open: dict[WindowKey, Window] = {}
        # Kept apart, since a single rank may send one at any step.
        self.parts: dict[WindowKey, Window] = {}
        self.last: Window | None = None  # the newest whole one that all ranks reported
        self.last_part: Window | None = None  # the same for a part, unless a whole one has followed it
        self.completed = 0
        self.abandoned = 0
        self.stale_reports = 0

    def add(self, report: Report, now: float) -> None:
        if report.part:
            self._add_part(report, now)
            return
        key = WindowKey(report.instance, report.epoch, report.window, 0, "")
        window = self.open.get(key)
        over = self.last and report.instance == self.last.instance and key <= self.last.key
        if over or (window and report.rank in window.reports):
            self.stale_reports += 1
            return
        if window is None:
            if len(self.open) == MAX_OPEN_WINDOWS:
                self._abandon(next(iter(self.open)))
            window = self.open[key] = Window(report, now)
        window.add(report)
        if window.complete:
            self.last, self.last_part = self.open.pop(key), None
            self.completed += 1
            for other in [other for other in self.open if other.instance != key.instance or other < key]:
                self._abandon(other)
            self.parts = {other: part for other, part in self.parts.items() if self._is_news(other)}

    def _add_part(self, report: Report, now: float) -> None:
        key = WindowKey(report.instance, report.epoch, report.window, report.end, report.part)
        if report.part == "standing" or not self._is_news(key):
            return
        if key not in self.parts:
            if len(self.parts) == _MAX_OPEN_PARTS:
                del self.parts[next(iter(self.parts))]
            self.parts[key] = Window(report, now)
        part = self.parts[key]
        if report.rank not in part.reports:
            part.add(report)
        # Ranks that are asked from outside answer at different moments, so a difference between them is no fault.
        if part.complete and not self.parts.pop(key).problem:
            self.last_part = part
            self.completed += part.part == "asked"

    def _is_news(self, key: WindowKey) -> bool:
        newest = self.last_part or self.last
        return newest is None or newest.instance != key.instance or key > newest.key

    def _abandon(self, key: WindowKey) -> None:
        del self.open[key]
        self.abandoned += 1
