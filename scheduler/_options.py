"""What an operator can set. Each is a keyword of `start_scheduler` and a key of `eplb scheduler --options`."""

import difflib
import inspect
import math
import numbers
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from typing import Any

import eplb
from eplb.core import InvalidArgumentError, ProtocolError, slots_per_rank
from eplb.formats import parse_bandwidth, parse_bytes
from eplb.wire import MAX_EXPERTS, MAX_LAYERS, MAX_RANKS, Report, check_job_name

_RANGES = {
    "payback_steps": (1, math.inf),
    "max_bytes_per_step": (1, math.inf),
    "bandwidth": (1, math.inf),
    "silent_seconds": (0.01, 86400),
    "stalled_seconds": (0.01, 86400),
    "slot_budget": (1, MAX_LAYERS * MAX_EXPERTS),
    "metrics_port": (0, 65535),
    "world_size": (1, MAX_RANKS),
    "expert_num": (1, MAX_EXPERTS),
    "block_num": (1, MAX_LAYERS),
    "max_move": (0, math.inf),
    "redundant": (0, MAX_EXPERTS),
}
_COSTS = ("min_gain", "move_cost", "cross_node_cost", "wake_cost", "away_cost")
_FRACTIONAL = ("bandwidth", "silent_seconds", "stalled_seconds", *_COSTS)
_PARSERS: dict[str, Any] = {"bandwidth": parse_bandwidth, "max_bytes_per_step": parse_bytes, "mode": str.upper}
_TEXTS = ("record", "warm_start", "metrics_host", "tls_cert", "tls_key", "state")
LOG_OPTIONS = ("verbose", "log_format")
_WHOLE_DAEMON = ("metrics_port", "metrics_host", "tls_cert", "tls_key", "job_keys", "jobs", "state", *LOG_OPTIONS)
_LARGEST = 2**63 - 1  # what the wire and the planner's kernels can hold


@dataclass(frozen=True)
class Options:
    observe_only: bool = False
    payback_steps: int = 1000  # a plan must save its own copy time within this many steps
    max_bytes_per_step: int | None = None
    bandwidth: float | None = None  # bytes per second, until the ranks have timed a transfer
    silent_seconds: float = 10.0
    stalled_seconds: float = 60.0  # of stepping without a commit, while a plan is under way
    state: str | None = None  # the folder that keeps the operator's orders
    verbose: bool = False
    log_format: str | None = None
    record: str | None = None
    warm_start: str | None = None
    metrics_port: int | None = None
    metrics_host: str = "127.0.0.1"
    tls_cert: str | None = None
    tls_key: str | None = None
    job_keys: Mapping[str, str | bytes] = field(default_factory=dict, repr=False)
    jobs: Mapping[str, "Options"] = field(default_factory=dict)  # for the jobs that have options of their own
    # MindIE-SD's names. The ranks bring their own shape, so these check it, and ranks that lack one ask for it.
    world_size: int | None = None
    expert_num: int | None = None
    block_num: int | None = None
    max_move: int | None = None
    redundant: int | None = None
    mode: str | None = None
    # Keywords of eplb.Planner that mean something else for running ranks.
    down_ranks: tuple[int, ...] = ()  # drained from the start
    slot_budget: int | None = None  # only checked: a rank's slots are fixed when it attaches
    planner: Mapping[str, Any] = field(default_factory=dict)  # keywords of eplb.Planner

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """Sort `keywords` into the scheduler's own and the planner's. None means the default."""
        given = _read(keywords)
        jobs = {}
        for job, own in _mapping("jobs", given.pop("jobs", {})).items():
            overrides = _read(_mapping(f"jobs.{job}", own))
            if shared := overrides.keys() & _WHOLE_DAEMON:
                raise InvalidArgumentError(f"{min(shared)} is for the whole scheduler. Move it out of jobs.{job}.")
            jobs[check_job_name(job)] = cls.from_keywords(given | overrides)
        planner = {name: given.pop(name) for name in _planner_names() if name in given}
        return cls(**given, jobs=jobs, planner=planner)

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            kind, word = (numbers.Real, "a number") if name in _FRACTIONAL else (numbers.Integral, "a whole number")
            if value is not None and not (isinstance(value, kind) and least <= float(value) <= most):
                span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
                raise InvalidArgumentError(f"{name} is {value!r:.60}; expected {word} {span}.")
        for name in _TEXTS:
            if not isinstance(getattr(self, name), str | None):
                raise InvalidArgumentError(f"{name} is {getattr(self, name)!r:.60}; expected a name.")
        for name in ("observe_only", "verbose"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidArgumentError(f"{name} is {getattr(self, name)!r:.60}; expected true or false.")
        if self.log_format not in (None, "text", "json"):
            raise InvalidArgumentError(f"log_format is {self.log_format!r:.60}; expected text or json.")
        if self.down_ranks and self.observe_only:
            raise InvalidArgumentError("down_ranks moves experts, which observe_only forbids. Drop one of the two.")
        if self.mode not in (None, "A2A", "AG", "EX"):
            raise InvalidArgumentError(f"mode is {self.mode!r:.60}; expected A2A, AG or EX.")
        if self.tls_key and not self.tls_cert:
            raise InvalidArgumentError("tls_key was given without tls_cert. Give both, or one file that holds both.")
        _mapping("job_keys", self.job_keys)
        if self.world_size and self.expert_num:
            slots_per_rank(self.expert_num, self.world_size, self.redundant or 0)
        if self.planner:
            # Finds now all that does not depend on the model's shape.
            speeds = self.planner.get("rank_speed")
            eplb.Planner(self.world_size or (isinstance(speeds, list) and len(speeds)) or 1, 1, **self.planner)

    def of_job(self, job: str) -> "Options":
        return self.jobs.get(job, self)

    @property
    def settings(self) -> dict[str, Any]:
        """What a drop-in rank asks for before it makes its slots."""
        return {name: getattr(self, name) for name in ("world_size", "expert_num", "block_num", "redundant", "mode")}

    def check_shape(self, report: Report) -> None:
        (layers, experts), ranks = report.total.shape, report.layout.shape[1]
        for flag, allowed, actual, noun in (
            ("world_size", self.world_size in (None, ranks) or report.epoch > 0, ranks, "ranks"),
            ("expert_num", self.expert_num in (None, experts), experts, "experts"),
            ("block_num", layers <= (self.block_num or layers), layers, "MoE layers"),
        ):
            if not allowed:
                raise ProtocolError(
                    f"it has {actual} {noun}, but the scheduler has --{flag} {getattr(self, flag)}; drop that flag"
                )
        if self.slot_budget and (slots := int((report.layout >= 0).sum(2).max(1).sum())) > self.slot_budget:
            raise ProtocolError(
                f"its layers have {slots} slots in all, but the scheduler has --slot-budget {self.slot_budget}; "
                "start the ranks from a layout of `eplb plan --spare-budget`, or drop that flag"
            )

    def planner_keywords(self, layers: int) -> dict[str, Any]:
        keywords = dict(self.planner)
        if self.mode == "EX" and self.max_move is not None:
            # MindIE-SD counts swaps in each layer, and a swap is two moves.
            keywords.setdefault("max_moves", 2 * self.max_move * layers)
        return keywords


def option_names() -> list[str]:
    return [spec.name for spec in fields(Options) if spec.name != "planner"] + _planner_names()


def _planner_names() -> list[str]:
    parameters = inspect.signature(eplb.Planner).parameters
    own = {"layer_slots", *(spec.name for spec in fields(Options))}  # the ranks report each layer's slots
    return [name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY and name not in own]


def rank_list(name: str, value: Any) -> tuple[int, ...]:
    listed = list(value) if isinstance(value, list | tuple | set | range) else [value]
    for rank in listed:
        if isinstance(rank, bool) or not (isinstance(rank, numbers.Integral) and 0 <= int(rank) < MAX_RANKS):
            raise InvalidArgumentError(f"{name} has {rank!r:.60}; expected ranks from 0 to {MAX_RANKS - 1}.")
    return tuple(sorted(set(map(int, listed))))


def check_size(name: str, value: Any) -> None:
    """Refuse a number too large to compute with, wherever in the option it stands."""
    if isinstance(value, int) and abs(value) > _LARGEST:
        raise InvalidArgumentError(f"{name} has a number above {_LARGEST:.0e}. Look for a typing mistake.")
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.items() if isinstance(value, Mapping) else value:
            check_size(name, item)


def _mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InvalidArgumentError(f"{name} is a {type(value).__name__}; expected `name: value` pairs.")
    return value


def _read(keywords: Mapping[Any, Any]) -> dict[str, Any]:
    """Check the names, and turn the forms that files and flags use into values."""
    check_size("an option's name", list(keywords))
    given = {str(name).replace("-", "_").lower(): value for name, value in keywords.items() if value is not None}
    known = option_names()
    for name, value in given.items():
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            fix = f"Did you mean {close[0]}?" if close else f"The options are {', '.join(known)}."
            raise InvalidArgumentError(f"the scheduler has no option {name!r:.60}. {fix}")
        check_size(name, value)
        if name == "down_ranks":
            given[name] = rank_list(name, value)
        elif name == "pinned":
            given[name] = {_pin(key): ranks for key, ranks in _mapping(name, value).items()}
        elif isinstance(value, str) and name in _PARSERS:
            given[name] = _PARSERS[name](value)
        elif isinstance(value, str | float) and name in (*_RANGES, *_FRACTIONAL, "max_moves", "max_moves_per_rank"):
            with suppress(ValueError):  # YAML reads 1e3 as text, and templates quote numbers
                number = float(value)
                given[name] = int(number) if number.is_integer() and name not in _FRACTIONAL else number
        check_size(name, given[name])
    return given


def _pin(key: Any) -> Any:
    """JSON's keys are text, so an expert is "7", and one of a single layer "3/7"."""
    if not isinstance(key, str):
        return key
    if not (match := re.fullmatch(r"(?:(\d{1,9})/)?(\d{1,9})", key)):
        raise InvalidArgumentError(f"pinned has the key {key!r:.60}; expected an expert, 7, or a layer and one, 3/7.")
    return (int(match[1]), int(match[2])) if match[1] else int(match[2])
