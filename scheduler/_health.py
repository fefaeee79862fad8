"""Whether a job is healthy: it is balancing, or has a reason not to."""

from dataclasses import dataclass

from eplb.scheduler._options import Options
from eplb.scheduler._state import JobState
from eplb.scheduler._windows import name_ranks

PROBLEMS = ("split", "ranks_lost", "ranks_failing", "stalled", "error", "unsaved")  # the gravest first


@dataclass(frozen=True)
class Circumstances:
    """What health depends on besides the job's own state."""

    options: Options
    restored: float | None = None  # when it was read from --state, if it had ranks before the restart
    unsaved: str = ""  # why its state could not be written


def problems(job: JobState, now: float, around: Circumstances) -> dict[str, str]:
    """The reason for each kind of problem that the job has. A healthy job has none."""
    attended = any(rank.connected for rank in job.roster.ranks.values())
    found = _while_attended(job, now, around.options) if attended else {"ranks_lost": _vanished(job, now, around)}
    found["unsaved"] = around.unsaved and f"a restart would lose its pause, drains and history: {around.unsaved}"
    return {kind: found[kind] for kind in PROBLEMS if found.get(kind)}


def ranks_seen(job: JobState, *, closed: bool) -> list[int]:
    """Of the job's present ranks that have ever connected, those that have closed, or those that have not."""
    return [number for number, rank in job.roster.ranks.items() if rank.closed == closed and number < job.roster.size]


def _vanished(job: JobState, now: float, around: Circumstances) -> str:
    fix = "Start the engine again or, if it is gone for good, run `eplb resume --forget`"
    if gone := ranks_seen(job, closed=False):
        return f"{name_ranks(gone)}: not connected, and did not close, so probably dead. {fix}"
    if not job.roster.ranks and around.restored is not None and now - around.restored > around.options.silent_seconds:
        return f"its ranks have not come back since the scheduler restarted. {fix}"
    return ""


def _while_attended(job: JobState, now: float, options: Options) -> dict[str, str]:
    found = {"split": job.split}
    states = {job.roster.condition(rank, now)[0] for rank in range(job.roster.size)} - {"ok", "closed"}
    if states:
        trouble = job.roster.trouble(now).removeprefix(job.split).removeprefix("; ")
        found["ranks_lost" if states & {"absent", "silent"} else "ranks_failing"] = trouble
    elif job.decision and job.decision.kind == "error" and not job.split:
        found["error"] = job.decision.reason
    if job.stalled_seconds > options.stalled_seconds:
        found["stalled"] = (
            f"a plan has not advanced for {job.stalled_seconds:.0f} s although the ranks are stepping. "
            "Look at their logs, and at --max-bytes-per-step"
        )
    return found
