"""What is to be served, and under which limits. Errors name the options of `eplb size`."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from eplb.core import InvalidArgumentError
from eplb.formats import AscendRelease
from eplb.models import Bits, ModelShape
from eplb.sizing._engine import ENGINES, EngineProfile

Phase = Literal["aggregated", "prefill", "decode"]

PHASES: tuple[Phase, ...] = ("aggregated", "prefill", "decode")
MOST_TOKENS = 1 << 24
_LARGEST_BATCH = 1 << 16
_LINEAR_ACTIONS = (
    "DISABLED", "FP8", "MXFP4", "W8A8_DYNAMIC", "W8A8_STATIC", "W8A16_DYNAMIC", "W8A16_STATIC", "W4A8_DYNAMIC",
    "W4A8_STATIC", "W4A16", "NVFP4",
)  # fmt: skip


@dataclass(frozen=True)
class Precision:
    experts: Bits
    dense: Bits  # attention, shared experts and dense layers; embeddings stay in 16 bits
    kv: int = 16


def choose_precision(
    model: ModelShape, linear: str | None = None, non_expert: str | None = None, attention: str | None = None
) -> Precision:
    """From the names of msmodeling's actions; where none is given, as the checkpoint is stored."""
    stored = model.stored
    experts = _bits("--quantize-linear-action", linear) if linear else stored.experts
    if experts.weights > 16:  # engines load a 32-bit checkpoint in 16 bits
        experts = Bits()
    dense = experts if linear else stored.dense
    if non_expert:
        dense = _bits("--quantize-non-expert-linear-action", non_expert)
    if attention is None:
        return Precision(experts, dense, stored.kv_bits)
    if attention.upper() not in ("DISABLED", "INT8", "FP8"):
        raise InvalidArgumentError(f"--quantize-attention-action is {attention!r}. Choose from DISABLED, INT8, FP8.")
    return Precision(experts, dense, 16 if attention.upper() == "DISABLED" else 8)


def _bits(option: str, action: str) -> Bits:
    name = action.upper().replace("-", "_")
    if name not in _LINEAR_ACTIONS and f"{name}_STATIC" not in _LINEAR_ACTIONS:
        raise InvalidArgumentError(f"{option} is {action!r}. Choose from {', '.join(_LINEAR_ACTIONS)}.")
    if name.startswith("W"):
        weights, activations = map(int, re.findall(r"\d+", name))
        return Bits(weights, activations, integer=True)
    return {"DISABLED": Bits(), "FP8": Bits(8, 8), "MXFP4": Bits(4, 4, 0.25), "NVFP4": Bits(4, 4, 0.5)}[name]


@dataclass(frozen=True)
class Settings:
    input_length: int
    output_length: int
    precision: Precision
    ttft_ms: float = math.inf
    tpot_ms: float = math.inf
    max_batched_tokens: int = 8192  # per step and DP replica
    batch_range: tuple[int, int] = (1, _LARGEST_BATCH)  # requests per DP replica
    acceptance: tuple[float, ...] = ()  # one rate for each speculative token
    hit_rate: float = 0.0
    serving_ms: float = 0.0
    reserved_gib: float = 10.0
    staging_gib: float = 0.25
    overlap: str = "auto"
    engine: EngineProfile = ENGINES[None]
    arrivals: str = "steady"
    ascend: AscendRelease = AscendRelease()  # noqa: RUF009, since it is frozen

    def __post_init__(self) -> None:
        for option, tokens in (
            ("--input-length", self.input_length),
            ("--output-length", self.output_length),
            ("--max-batched-tokens", self.max_batched_tokens),
        ):
            require(option, tokens, 1 <= tokens <= MOST_TOKENS, f"1 to {MOST_TOKENS:,} tokens")
        for option, limit in (("--ttft-limits", self.ttft_ms), ("--tpot-limits", self.tpot_ms)):
            require(option, limit, limit > 0, "milliseconds above 0, or inf")
        for option, amount in (
            ("--serving-cost", self.serving_ms),
            ("--reserved-memory-gb", self.reserved_gib),
            ("--staging-memory-gb", self.staging_gib),
        ):
            require(option, amount, 0 <= amount <= 1e6, "0 to 1,000,000")
        least, most = self.batch_range
        require("--batch-range", f"{least} {most}", 1 <= least <= most <= MOST_TOKENS, "MAX or MIN MAX, from 1 up")
        for rate in self.acceptance:
            require("--mtp-acceptance-rate", rate, 0 <= rate <= 1, "rates from 0 to 1")
        require("--prefix-cache-hit-rate", self.hit_rate, 0 <= self.hit_rate < 1, "a share from 0 to below 1")
        require("--two-batch-overlap", self.overlap, self.overlap in ("auto", "on", "off"), "auto, on or off")
        require("--arrivals", self.arrivals, self.arrivals in ("steady", "burst"), "steady or burst")

    @property
    def cached_tokens(self) -> int:
        return min(math.floor(self.input_length * self.hit_rate), self.input_length - 1)

    @property
    def new_tokens(self) -> int:
        return self.input_length - self.cached_tokens

    @property
    def prefill_chunks(self) -> int:
        return math.ceil(self.new_tokens / self.max_batched_tokens)

    @property
    def drafts(self) -> int:
        return len(self.acceptance)

    @property
    def tokens_per_step(self) -> float:
        """What one decode step yields for one request."""
        return 1 + sum(self.acceptance)

    @property
    def decode_steps(self) -> float:
        """Of one request. Prefill yields its first token."""
        return max(self.output_length - 1, 1) / self.tokens_per_step

    @property
    def decode_context(self) -> int:
        """The mean over a request's steps, and so over the requests of a batch in steady state."""
        return self.input_length + self.output_length // 2 + self.drafts + 1


def require(option: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        raise InvalidArgumentError(f"{option} is {value}; expected {expected}.")
