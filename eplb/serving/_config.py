"""What `eplb run` was asked to do. Plain data, so that it can be sent to the ranks as JSON."""

from dataclasses import dataclass, field
from typing import Any

from eplb.core import InvalidArgumentError, check_choice
from eplb.wire import MODES

BUILT_IN_EXPERTS = 32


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
    source: str = "host"
    interval: int = 8
    device: str = "cpu"
    dtype: str | None = None
    scheduler: str | None = None  # None: an embedded one
    job: str | None = None
    balance: bool = True
    verify: bool = False
    self_test: bool = False
    record: str | None = None

    def __post_init__(self) -> None:
        check_choice("--mode", self.mode, MODES)
        check_choice("--dispatch", self.dispatch, ("split", "static"))
        check_choice("--source", self.source, ("host", "peer"))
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
