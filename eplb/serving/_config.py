"""What `eplb run` was asked to do. Plain data, so that it can be sent to the ranks as JSON."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eplb.core import InvalidArgumentError, check_choice
from eplb.wire import MODES

BUILT_IN_EXPERTS = 32
ELASTIC_STEPS = 2000  # time enough to kill a rank, and for its replacement to start


def spare_slots_to_lose_a_rank(experts: int, ranks: int) -> int:
    return max(1, -(-experts // max(ranks - 1, 1)) - -(-experts // max(ranks, 1)))


@dataclass(frozen=True)
class RunConfig:
    ranks: int = 4
    model: str | None = None
    prompts: list[Any] = field(default_factory=list)  # each a text or a list of chat messages
    max_new_tokens: int = 16
    batch_size: int = 1
    steps: int | None = None
    spare_slots: int = 1
    mode: str = "a2a"
    dispatch: str = "split"
    source: str = "auto"
    interval: int = 8
    device: str = "cpu"
    dtype: str | None = None
    scheduler: str | None = None  # None: an embedded one
    job: str | None = None
    balance: bool = True
    verify: bool = False
    self_test: bool = False
    record: str | None = None
    elastic: bool = False
    experts: int = BUILT_IN_EXPERTS  # in a layer; only an elastic run needs to be told

    def __post_init__(self) -> None:
        check_choice("--mode", self.mode, MODES)
        check_choice("--dispatch", self.dispatch, ("split", "static"))
        check_choice("--source", self.source, ("auto", "host", "peer"))
        check_choice("--device", self.device, ("cpu", "cuda", "npu"))
        check_choice("--dtype", self.dtype or "auto", ("auto", "float32", "bfloat16", "float16"))
        for name in ("ranks", "max_new_tokens", "batch_size", "steps", "interval", "spare_slots"):
            value, least = getattr(self, name), 0 if name == "spare_slots" else 1
            if value is not None and value < least:
                raise InvalidArgumentError(f"--{name.replace('_', '-')} is {value}; expected {least} or more.")
        if self.prompts and not self.model:
            raise InvalidArgumentError("--prompts needs --model: the built-in model takes no text.")
        if self.self_test and not self.balance:
            raise InvalidArgumentError("--self-test moves experts, which --no-balance rules out. Drop one of them.")
        if self.dtype and not self.model:
            raise InvalidArgumentError("--dtype needs --model: the built-in model is float32.")
        if self.elastic:
            self._check_elastic()

    def _check_elastic(self) -> None:
        for flag, given, reason in (
            ("--verify for a --model", self.model and self.verify, "a dead rank takes its logits with it"),
            ("--device", self.device != "cpu", "it runs only on the CPU"),
            ("--source peer", self.source == "peer", "a dead rank's experts come from the host store"),
            ("--no-balance", not self.balance, "the balancer does the regrouping"),
            ("--record", self.record, "a dead rank takes its counts with it"),
            ("--self-test", self.self_test, "a replacement could not repeat it"),
        ):
            if given:
                raise InvalidArgumentError(f"--elastic does not go with {flag}: {reason}. Drop one of them.")
        if self.ranks < 2:
            raise InvalidArgumentError("--elastic needs --ranks 2 or more, so that one can go on.")
        if (short := self.experts - (self.ranks - 1) * self.slots) > 0:
            raise InvalidArgumentError(
                f"without one of the {self.ranks} ranks, the others would be {short} slots short. "
                f"Give --spare-slots {spare_slots_to_lose_a_rank(self.experts, self.ranks)} or more."
            )

    @property
    def slots(self) -> int:
        """On each rank."""
        return -(-self.experts // self.ranks) + self.spare_slots

    def for_ranks(self, ranks: int) -> "RunConfig":
        """The same slots on each of `ranks` ranks, for one that joins a group of that size."""
        spare_slots = self.slots - -(-self.experts // ranks)
        steps = self.steps or (None if self.model else ELASTIC_STEPS)
        return replace(self, ranks=ranks, spare_slots=spare_slots, steps=steps, elastic=False)

    @property
    def batches(self) -> int:
        return -(-len(self.prompts) // self.batch_size)

    def outputs(self, texts: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
        """From each prompt's number, text and count of new tokens, in any order."""
        return [{"prompt": self.prompts[i], "text": text, "new_tokens": n} for i, text, n in sorted(map(tuple, texts))]
