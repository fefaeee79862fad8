"""What ranks and the scheduler say to each other."""

import enum
import hashlib
import re
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from eplb.core import DISPATCH_RULES, InvalidArgumentError, ProtocolError

PROTOCOL_VERSION = 1
MODES = ("a2a", "ag")
PHASES = ("prefill", "decode")  # numbered from 1 in arrays, where 0 is unknown
# Less than a whole window: the steps so far, the few steps after a shift in traffic, or no steps at all.
PARTS = ("asked", "shift", "standing")
LARGE_STEP = 3  # times the tokens of a window's median step

MAX_FRAME_BYTES = 64 << 20
MAX_ELEMENTS = 16 << 20  # in all the arrays of one message
MAX_LAYERS = 512
MAX_EXPERTS = 4096
MAX_RANKS = 1024
MAX_SAMPLES = 256
MAX_TEXT = 500  # a longer error or reason is cut

_NUMBERS: dict[Any, Any] = {int: (int, np.integer), float: (float, int, np.floating, np.integer), bool: bool}


def _no_array() -> np.ndarray:
    return np.zeros(0, np.uint8)


class TaskType(enum.Enum):
    PROFILE = 1
    UPDATE_LAYOUT = 2


@dataclass
class TaskPayload:
    """One instruction for a rank's daemon thread.

    UPDATE_LAYOUT's `data` has `layout` `[layers, ranks, slots]`, the `base_version` that it was planned from, and
    optionally `max_bytes_per_step`, the most that a rank may receive per step. The scheduler's own PROFILE has
    `shift`, the `window` and `end` of a report that some ranks have sent and the others should send too.
    """

    task_type: TaskType
    worker_rank: int | None = None
    moe_layer_idx: int | None = None
    data: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.task_type, TaskType):
            raise InvalidArgumentError(f"task_type is {self.task_type!r}; expected a TaskType.")
        if not isinstance(self.data, dict):
            raise InvalidArgumentError(f"data is a {type(self.data).__name__}; expected a dict.")
        if self.task_type is TaskType.UPDATE_LAYOUT and not self.data:
            raise InvalidArgumentError("UPDATE_LAYOUT needs data with a layout and its base_version.")


@dataclass(frozen=True)
class Report:
    """One rank's window. It says all that a scheduler with no saved state needs.

    A new field needs a default, since ranks of an earlier release do not send it.
    """

    rank: int
    instance: int  # random, and shared by the ranks that attached together; a restarted engine has a new one
    window: int  # counts up from 0, in step on all ranks; some may be skipped
    steps: int  # in this window, without warm-up and idle ones
    total: np.ndarray  # [layers, experts] tokens in the whole window
    samples: np.ndarray  # [samples, layers, experts] single steps, the same ones on all ranks; zero if idle
    layout: np.ndarray  # live at the end of the window; -1 is an empty slot
    version: int  # commits so far; one plan may take several
    mode: str = "a2a"  # "a2a": a rank counts its own tokens, so sum the reports; "ag": each counts all of them
    nodes: int = 1  # of equally many consecutive ranks
    groups: int = 1  # the router's expert groups
    pending_plan: int = 0  # the plan that this rank is moving towards, or 0
    last_plan: int = 0  # the last plan that was committed whole, or 0
    plans_committed: int = 0
    experts_moved: int = 0  # to this rank since it attached, like bytes_moved
    bytes_moved: int = 0
    expert_bytes: int = 0
    transfer_seconds: float = 0.0  # to stage and commit one expert; 0 until measured
    token_seconds: float = 0.0  # expert compute per routed token; 0 unless the engine times it
    step_seconds: float = 0.0  # wall time of a usual step in this window, without idle gaps
    error: str = ""  # what went wrong on this rank since its last report
    dispatch: str = "even"  # how the engine shares an expert's tokens between replicas
    can_drain: bool = False
    wake_cost: float = 0.0  # the time to read one expert's weights, in tokens; 0 if unknown
    timed_rows: int = 0  # the tokens behind token_seconds; 0 if none were timed in this window
    epoch: int = 0  # regroups so far; windows count from 0 after each
    member: int = 0  # random, and kept through regroups, while `rank` is not
    part: str = ""  # one of PARTS, or nothing for a whole window
    end: int = 0  # how many of the window's steps had passed, idle ones included
    shifted: bool = False  # the last steps are unlike those before them
    step_tokens: np.ndarray = field(default_factory=_no_array)  # [steps] in all layers, idle steps included
    step_phases: np.ndarray = field(default_factory=_no_array)  # [steps]
    sample_steps: np.ndarray = field(default_factory=_no_array)  # [samples] positions in step_tokens
    rare: np.ndarray = field(default_factory=_no_array)  # [rare, layers, experts] steps that a sample would miss
    rare_steps: np.ndarray = field(default_factory=_no_array)  # [rare] their positions, which differ between ranks


@dataclass(frozen=True)
class Fault:
    """A rank keeps serving but will not balance again."""

    rank: int
    reason: str


def plan_id(base_version: int, layout: np.ndarray) -> int:
    """A positive 62-bit digest, so that it and its negative fit the vote's int64."""
    digest = hashlib.blake2b(f"{base_version}:{layout.shape}".encode(), digest_size=8)
    digest.update(np.ascontiguousarray(layout, dtype="<i4").tobytes())
    return (int.from_bytes(digest.digest(), "little") >> 2) or 1


def check_job_name(job: object) -> str:
    """Job names end up in file names, metric labels and logs, so they are kept plain."""
    if not isinstance(job, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", job):
        raise InvalidArgumentError(
            f"{job!r:.80} is not a job name. Use 1 to 64 letters, digits, '_', '.' or '-', starting with a letter "
            "or a digit."
        )
    return job


def check_report(report: Report) -> None:
    """Check types, shapes and limits. Whether the layout holds every expert is left to one check per window."""
    for spec in fields(Report):
        value: Any = getattr(report, spec.name)
        if spec.type is str:
            valid = isinstance(value, str)
        elif spec.type is np.ndarray:
            valid = isinstance(value, np.ndarray) and value.dtype.kind in "iuf"
        else:
            valid = isinstance(value, _NUMBERS[spec.type]) and 0 <= float(value) <= 2**64
        if not valid:
            raise ProtocolError(f"its {spec.name} is {value!r:.60}")
    total, samples, layout = report.total, report.samples, report.layout
    if total.ndim != 2 or samples.shape[1:] != total.shape or layout.ndim != 3 or len(layout) != len(total):
        raise ProtocolError(f"its shapes disagree: total {total.shape}, samples {samples.shape}, layout {layout.shape}")
    (layers, experts), (_, ranks, slots) = total.shape, layout.shape
    for name, size, least, most in (
        ("layers", layers, 1, MAX_LAYERS),
        ("experts", experts, 1, MAX_EXPERTS),
        ("ranks", ranks, report.rank + 1, MAX_RANKS),
        ("slots", slots, 1, experts),
        ("samples", len(samples), 0, MAX_SAMPLES),
        ("nodes", report.nodes, 1, ranks),
        ("groups", report.groups, 1, experts),
    ):
        if not least <= size <= most:
            raise ProtocolError(f"it has {size} {name}, outside the limits of {least} to {most}")
    for name, choices in (("mode", MODES), ("dispatch", DISPATCH_RULES), ("part", ("", *PARTS))):
        if getattr(report, name) not in choices:
            raise ProtocolError(f"its {name} is {getattr(report, name)!r:.20}, not one of {choices}")
    for counts in (total, samples, report.rare, report.step_tokens):
        if counts.size and not (counts.min() >= 0 and counts.max() < 2.0**53):
            raise ProtocolError("it has token counts that are negative, NaN or too large")
    _check_steps(report)


def _check_steps(report: Report) -> None:
    steps, rare = report.step_tokens.size, report.rare_steps.size
    for name, length, limit in (
        ("step_phases", steps, len(PHASES) + 1),
        ("sample_steps", len(report.samples) if steps else 0, steps),
        ("rare_steps", min(rare, MAX_SAMPLES), steps),
    ):
        ids = getattr(report, name)
        if ids.shape != (length,) or ids.dtype.kind == "f" or not ((ids >= 0) & (ids < limit)).all():
            raise ProtocolError(f"its {name} are not {length} whole numbers below {limit}")
    if report.step_tokens.ndim != 1 or (rare and report.rare.shape != (rare, *report.total.shape)):
        raise ProtocolError(f"its shapes disagree: step_tokens {report.step_tokens.shape}, rare {report.rare.shape}")
