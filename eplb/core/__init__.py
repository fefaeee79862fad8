"""Layouts, loads, model shapes, files and errors: what every other package builds on."""

from eplb.core._atomic import atomic_write, check_writable
from eplb.core._dispatch import DISPATCH_RULES, balance, check_dispatch, mean_over_peak, nearest_shares, rank_load
from eplb.core._errors import (
    EplbError,
    FormatError,
    InvalidArgumentError,
    LayoutError,
    ProtocolError,
    RankError,
    SchedulerError,
    TransferError,
    check_choice,
)
from eplb.core._experts import ExpertShape, read_experts
from eplb.core._layout import (
    arrivals,
    check_fit,
    check_layout,
    check_load,
    contiguous_layout,
    interleaved_layout,
    keep_slots,
    node_of_ranks,
    replica_counts,
    slots_per_rank,
    survivable,
    used_slots,
)
from eplb.core._mixers import Mixer
from eplb.core._model import ModelShape, read_model
from eplb.core._priorities import LEVELS, format_schedule, group_options, level_values, parse_schedule, priorities
from eplb.core._quantisation import Bits

__all__ = [
    "DISPATCH_RULES",
    "LEVELS",
    "Bits",
    "EplbError",
    "ExpertShape",
    "FormatError",
    "InvalidArgumentError",
    "LayoutError",
    "Mixer",
    "ModelShape",
    "ProtocolError",
    "RankError",
    "SchedulerError",
    "TransferError",
    "arrivals",
    "atomic_write",
    "balance",
    "check_choice",
    "check_dispatch",
    "check_fit",
    "check_layout",
    "check_load",
    "check_writable",
    "contiguous_layout",
    "format_schedule",
    "group_options",
    "interleaved_layout",
    "keep_slots",
    "level_values",
    "mean_over_peak",
    "nearest_shares",
    "node_of_ranks",
    "parse_schedule",
    "priorities",
    "rank_load",
    "read_experts",
    "read_model",
    "replica_counts",
    "slots_per_rank",
    "survivable",
    "used_slots",
]
