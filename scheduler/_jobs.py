"""All the jobs of one daemon, and what an operator can ask of them."""

import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from eplb.core import FormatError, InvalidArgumentError, SchedulerError, check_layout, check_writable
from eplb.formats import read_layout
from eplb.scheduler._job import Job
from eplb.scheduler._options import Options
from eplb.scheduler._recorder import Recorder
from eplb.scheduler._seats import Runner
from eplb.scheduler._status import job_status

MAX_JOBS = 16


class Jobs:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.runners: dict[str, Runner] = {}
        self._lock = threading.Lock()
        self._started = time.monotonic()
        # Files are checked now, so that a mistake shows at the start and not when a job comes.
        every = (options, *options.jobs.values())
        self._warm_starts = {each.warm_start: _read_warm_start(each.warm_start) for each in every if each.warm_start}
        for record in filter(None, (each.record for each in every)):
            if Path(record).suffix != ".npz":
                raise InvalidArgumentError(f"cannot record to {record}: a recording's name ends in .npz.")
            check_writable(record)

    def get_or_start(self, name: str) -> Runner:
        with self._lock:
            if name not in self.runners:
                if len(self.runners) == MAX_JOBS:
                    unused = next((job for job, runner in self.runners.items() if not runner.seats), None)
                    if unused is None:
                        raise SchedulerError(f"the scheduler is at its limit of {MAX_JOBS} jobs. Start another one.")
                    self.runners.pop(unused).close()
                options = self.options.of_job(name)
                job = Job(name, options, warm_start=self._warm_starts.get(options.warm_start or ""))
                self.runners[name] = Runner(job, self._recorder(name, options.record))
            return self.runners[name]

    def _recorder(self, job: str, record: str | None) -> Recorder | None:
        if record is None:
            return None
        shared = record == self.options.record and job != "default"
        return Recorder(Path(record).with_suffix(f".{job}.npz") if shared else Path(record))

    def status(self, only: str | None = None) -> dict[str, Any]:
        now = time.monotonic()
        runners = {name: runner for name, runner in list(self.runners.items()) if only in (None, name)}
        jobs = {name: job_status(runner.snapshot, now) for name, runner in runners.items()}
        totals = ("ranks_connected", "plans_committed", "experts_moved", "bytes_moved")
        return {
            **{key: sum(job[key] for job in jobs.values()) for key in totals},
            "healthy": all(job["healthy"] for job in jobs.values()),
            "uptime": now - self._started,
            "jobs": jobs,
        }

    def close(self) -> None:
        with self._lock:
            for runner in self.runners.values():
                runner.close()


def _read_warm_start(path: str) -> np.ndarray:
    layout = read_layout(path)
    try:
        return check_layout(layout, int(layout.max()) + 1)
    except InvalidArgumentError as error:
        raise FormatError(f"cannot start from {path}: {error} Make one with `eplb export` or `eplb plan`.") from error


class Control:
    """The commands, for one connection. `scope` is the only job that its key opens, or None for all."""

    EXPOSED = ("status", "pause", "resume", "rebalance", "rollback", "export")

    def __init__(self, jobs: Jobs, scope: str | None) -> None:
        self._jobs, self._scope = jobs, scope

    def status(self, job: str | None = None) -> dict[str, Any]:
        return self._jobs.status(self._scope if job is None else self._runner(job).job.name)

    def pause(self, job: str | None = None) -> Any:
        return self._runner(job, start=True).ask(Job.pause)

    def resume(self, job: str | None = None) -> Any:
        return self._runner(job, start=True).ask(Job.resume)

    def rebalance(self, job: str | None = None, dry_run: bool = False) -> Any:
        return self._runner(job).ask(partial(Job.rebalance, dry_run=dry_run))

    def rollback(self, job: str | None = None) -> Any:
        return self._runner(job).ask(Job.rollback)

    def export(self, job: str | None = None) -> dict[str, Any]:
        state = self._runner(job).snapshot
        window = state.usable_window()
        return {"job": state.name, "layout": window.layout, "experts": window.experts, "layout_version": window.version}

    def _runner(self, job: str | None, start: bool = False) -> Runner:
        check_scope(self._scope, job or self._scope)
        runners = {name: runner for name, runner in list(self._jobs.runners.items()) if self._scope in (None, name)}
        if job is None and len(runners) == 1:
            return next(iter(runners.values()))
        if job in runners:
            return runners[job]
        if start and not runners and job is None:
            # So that an operator can pause before the engine starts.
            return self._jobs.get_or_start(self._scope or "default")
        if not runners:
            raise SchedulerError("no rank has connected to this scheduler yet. Check the address that the ranks use.")
        problem = "there are several jobs" if job is None else f"there is no job {job!r:.70}"
        raise SchedulerError(f"{problem}. Choose one with --job: {', '.join(runners)}.")


def check_scope(scope: str | None, job: str | None) -> None:
    if scope not in (None, job):
        raise SchedulerError(f"refused by the scheduler: this key opens job {scope} only. Set EPLB_JOB={scope}.")
