"""What `eplb status` shows of a snapshot of a job's state."""

from typing import Any

import numpy as np

from eplb.core import node_of_ranks, survivable
from eplb.scheduler._health import Circumstances, problems, ranks_seen
from eplb.scheduler._options import Options
from eplb.scheduler._state import DECISIONS, JobState
from eplb.scheduler._windows import Window, name_ranks


def job_status(job: JobState, now: float, around: Circumstances | None = None) -> dict[str, Any]:
    window, decision, roster, proposal = job.window, job.decision, job.roster, job.proposal
    ranks = [_rank_status(job, rank, now) for rank in range(roster.size)]
    connected = sum(rank["connected"] for rank in ranks)
    found = problems(job, now, around or Circumstances(Options()))
    trouble = (connected and roster.trouble(now)) or found.get("ranks_lost") or _closed(job, connected)
    waiting = "waiting for all ranks to report a window"
    return {
        "world_size": roster.size,
        "ranks_connected": connected,
        "healthy": not found,
        "problems": found,
        "paused": job.paused,
        "observe_only": job.observe_only,
        "drained": [rank for rank in job.wishes.drained if rank in job.empty_ranks],
        "draining": [rank for rank in job.wishes.drained if rank not in job.empty_ranks],
        "empty_ranks": list(job.empty_ranks),
        "slow_ranks": [rank for rank, speed in enumerate(job.rank_speeds) if speed < 1],
        "survives": window and _survives(window),
        "rollbacks_left": len(job.wishes.history),
        "regroups": job.regroups,
        "stalled_seconds": job.stalled_seconds,
        "decision": "waiting" if trouble or not decision else decision.kind,
        "reason": trouble or (decision.reason if decision else waiting),
        "last_decision": decision and {"kind": decision.kind, "reason": decision.reason, "age": now - decision.time},
        "layers": window and window.layers,
        "experts": window and window.experts,
        "slots_per_rank": window and window.slots,
        "window": window and window.number,
        "layout_version": max((rank["layout_version"] or 0 for rank in ranks), default=0),
        "dispatch": job.dispatch,
        "balance_observed": job.balance_observed,
        "balance_by_phase": dict(job.balance_by_phase),
        "time_by_phase": dict(job.time_by_phase),
        "seconds_saved": job.seconds_saved,
        "saved_is_estimate": job.saved_is_estimate,
        "saved_share": job.saved_share,
        "balance_predicted": proposal and proposal.balance_after,
        "balance_bound": proposal and proposal.balance_bound,
        "planner_seconds": proposal and proposal.planner_seconds,
        "gain_predicted": job.track.gain_predicted,
        "gain_observed": job.track.gain_observed,
        "plans_committed": max((rank["plans_committed"] for rank in ranks), default=0),
        "experts_moved": job.departed_moves + sum(rank["experts_moved"] for rank in ranks),
        "bytes_moved": job.departed_bytes + sum(rank["bytes_moved"] for rank in ranks),
        "windows_completed": job.windows.completed,
        "windows_abandoned": job.windows.abandoned,
        "stale_reports": job.windows.stale_reports,
        "bad_messages": roster.bad_messages,
        "decisions": {kind: job.decisions[kind] for kind in DECISIONS},
        "ranks": ranks,
    }


def _closed(job: JobState, connected: int) -> str:
    closed = ranks_seen(job, closed=True)
    if not closed:
        return ""
    return f"{name_ranks(closed)} closed, so balancing has ended" if connected else "its ranks have closed"


def _survives(window: Window) -> dict[str, Any]:
    """The ranks and the nodes of which any one could be lost, and every expert would still have a copy in a slot."""
    nodes = window.first.nodes
    return {
        "ranks": np.flatnonzero(survivable(window.layout)).tolist(),
        "nodes": np.flatnonzero(survivable(window.layout, node_of_ranks(window.ranks, nodes))).tolist(),
        "of_ranks": window.ranks,
        "of_nodes": nodes,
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
        "load": job.rank_loads[rank] if rank < len(job.rank_loads) else None,
        "speed": job.rank_speeds[rank] if rank < len(job.rank_speeds) else None,
    }
