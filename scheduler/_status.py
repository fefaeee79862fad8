"""What `eplb status` shows of a snapshot of a job's state."""

from typing import Any

from eplb.scheduler._state import DECISIONS, JobState


def job_status(job: JobState, now: float) -> dict[str, Any]:
    window, decision, roster, proposal = job.window, job.decision, job.roster, job.proposal
    ranks = [_rank_status(job, rank, now) for rank in range(roster.size)]
    trouble = roster.trouble(now)
    connected = sum(rank["connected"] for rank in ranks)
    waiting = "waiting for all ranks to report a window"
    return {
        "world_size": roster.size,
        "ranks_connected": connected,
        "healthy": not connected or not (trouble or (decision is not None and decision.kind == "error")),
        "paused": job.paused,
        "observe_only": job.observe_only,
        "decision": "waiting" if trouble or not decision else decision.kind,
        "reason": trouble or (decision.reason if decision else waiting),
        "last_decision": decision and {"kind": decision.kind, "reason": decision.reason, "age": now - decision.time},
        "layers": window and window.layers,
        "experts": window and window.experts,
        "slots_per_rank": window and window.slots,
        "window": window and window.number,
        "layout_version": max((rank["layout_version"] or 0 for rank in ranks), default=0),
        "balance_observed": job.balance_observed,
        "balance_predicted": proposal and proposal.balance_after,
        "balance_bound": proposal and proposal.balance_bound,
        "planner_seconds": proposal and proposal.planner_seconds,
        "gain_predicted": job.track.gain_predicted,
        "gain_observed": job.track.gain_observed,
        "plans_committed": max((rank["plans_committed"] for rank in ranks), default=0),
        "experts_moved": sum(rank["experts_moved"] for rank in ranks),
        "bytes_moved": sum(rank["bytes_moved"] for rank in ranks),
        "windows_completed": job.windows.completed,
        "windows_abandoned": job.windows.abandoned,
        "stale_reports": job.windows.stale_reports,
        "bad_messages": roster.bad_messages,
        "decisions": {kind: job.decisions[kind] for kind in DECISIONS},
        "ranks": ranks,
    }


def _rank_status(job: JobState, rank: int, now: float) -> dict[str, Any]:
    state = job.roster.ranks.get(rank)
    report = state.report if state else None
    word, reason = job.roster.condition(rank, now)
    return {
        "rank": rank,
        "connected": bool(state and state.connected),
        "state": word,
        "reason": reason,
        "last_error": state.last_error if state else "",
        "report_age": now - state.reported if state and report else None,
        "window": report and report.window,
        "layout_version": report and report.version,
        "plans_committed": report.plans_committed if report else 0,
        "experts_moved": report.experts_moved if report else 0,
        "bytes_moved": report.bytes_moved if report else 0,
        "step_seconds": report and report.step_seconds,
    }
