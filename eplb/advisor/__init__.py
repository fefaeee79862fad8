"""Private: the planner set-up that the offline commands share, and the replay and report behind `eplb advise`."""

from eplb.advisor._advice import Advice, advise
from eplb.advisor._commands import next_steps
from eplb.advisor._pricing import Costs, Serving
from eplb.advisor._replay import Replay
from eplb.advisor._report import check_can_draw, write_report
from eplb.advisor._setup import RankTokens, Setup, judge, step_times
from eplb.advisor._summary import as_json, describe_trace, size_command, table_rows

__all__ = [
    "Advice",
    "Costs",
    "RankTokens",
    "Replay",
    "Serving",
    "Setup",
    "advise",
    "as_json",
    "check_can_draw",
    "describe_trace",
    "judge",
    "next_steps",
    "size_command",
    "step_times",
    "table_rows",
    "write_report",
]
