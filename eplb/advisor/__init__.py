"""Private: the replay and report behind `eplb advise`."""

from eplb.advisor._advice import Advice, Costs, advise
from eplb.advisor._replay import Replay
from eplb.advisor._report import check_can_draw, write_report
from eplb.advisor._setup import Score, Setup, judge
from eplb.advisor._summary import as_json, describe_trace, next_steps, table_rows

__all__ = [
    "Advice",
    "Costs",
    "Replay",
    "Score",
    "Setup",
    "advise",
    "as_json",
    "check_can_draw",
    "describe_trace",
    "judge",
    "next_steps",
    "table_rows",
    "write_report",
]
