"""From blocks of steps to the reports that the scheduler gets. Runs on the daemon thread."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from eplb.wire import Report
from eplb.worker._engine import Engine
from eplb.worker.agree import Live
from eplb.worker.move import Staging
from eplb.worker.record._counting import BLOCK_STEPS, CountBuffer, CountWindows
from eplb.worker.record._tally import StepTally, busy_seconds, sample_positions
from eplb.worker.record._watch import WATCHED_STEPS, ShiftWatch

_TAILS_KEPT = 2
_TIMES_KEPT = 256


class Identity(NamedTuple):
    """The fields of a report that change only at a regroup."""

    rank: int
    instance: int
    nodes: int
    groups: int
    epoch: int = 0
    member: int = 0


@dataclass
class _Tail:
    """The last steps of a block, kept in case the other ranks see a shift in them."""

    rows: np.ndarray
    phases: list[int]
    live: Live


class Reporter:
    def __init__(self, windows: CountWindows, engine: Engine, staging: Staging, identity: Identity) -> None:
        self.windows, self.identity = windows, identity
        self._engine, self._staging = engine, staging
        self._shape = (len(engine.start_layout), engine.num_experts)
        self._tally = self._new_tally(0)
        self._watch = ShiftWatch()
        self._tails: dict[tuple[int, int], _Tail] = {}
        self._wanted: tuple[int, ...] | None = None
        self._seconds: list[float] = []
        self._token_seconds = self._step_seconds = 0.0

    def answer(self, data: dict[str, Any], live: Live) -> Report | None:
        """The report, if any, for a PROFILE with this `data`. `live` is what the rank serves now."""
        if isinstance(block := data.get("window"), CountBuffer):
            try:
                return self._take_block(block, data["live"])
            finally:
                self.windows.give_back(block)
        if "shift" in data:
            self._wanted = tuple(data["shift"])  # this rank may be a step behind those that saw it
            return self._shift_report(self._wanted)
        block = data.get("so_far") or self.windows.so_far()
        tally = deepcopy(self._tally) if self._tally.index == block.index else self._new_tally(block.index)
        if block.start >= tally.end:
            tally.add(block.start, self.windows.download(block), block.phases, block.steps)
        return self._report(live, part="asked", **tally.fields(), **self._timings())

    def standing(self, live: Live) -> Report:
        """The layout and the totals, without counts. It uses no device, so any thread may call it."""
        nothing = np.zeros((1, *self._shape), np.uint8)
        index = self.windows.open.index
        return self._report(live, part="standing", window=index, steps=0, total=nothing[0], samples=nothing[:0])

    def _new_tally(self, index: int) -> StepTally:
        return StepTally(index, self._shape, sample_positions([self.identity.instance, index], self.windows.interval))

    def _take_block(self, block: CountBuffer, live: Live) -> Report | None:
        rows = self.windows.download(block)
        if self._tally.index != block.index:
            self._tally = self._new_tally(block.index)
        tokens = self._tally.add(block.start, rows, block.phases, block.steps)
        self._seconds = (self._seconds + block.seconds)[-_TIMES_KEPT:]
        key, shifted = (block.index, block.end), False
        # A short window is itself as quick as a report of a shift.
        if self.windows.interval > BLOCK_STEPS and len(rows) >= WATCHED_STEPS:
            last = slice(-WATCHED_STEPS, None)
            self._tails[key] = _Tail(rows[last].copy(), block.phases[last], live)
            self._tails = dict(list(self._tails.items())[-_TAILS_KEPT:])
            shifted = self._watch.sees_shift(rows[last], tokens[last])
        if block.end == self.windows.interval:
            return self._report(live, shifted=shifted, **self._tally.fields(), **self._timings())
        return self._shift_report(key) if shifted or key == self._wanted else None

    def _shift_report(self, key: Any) -> Report | None:
        if (tail := self._tails.pop(key, None)) is None:
            return None  # already sent, too old, or yet to come
        tally = StepTally(key[0], self._shape, np.arange(WATCHED_STEPS))
        tally.add(0, tail.rows, tail.phases, int(tail.rows.any((1, 2)).sum()))
        self._step_seconds = self._step_seconds or busy_seconds(self._seconds)
        return self._report(tail.live, part="shift", **tally.fields() | {"end": key[1]})

    def _timings(self) -> dict[str, int]:
        rows, seconds = self._engine.take_timings()
        self._token_seconds = seconds / rows if rows else self._token_seconds
        self._step_seconds = busy_seconds(self._seconds) or self._step_seconds
        # A short window has too few steps to tell an idle gap by.
        self._seconds = self._seconds[-BLOCK_STEPS:]
        return {"timed_rows": rows}

    def _report(self, live: Live, **steps: Any) -> Report:
        engine, staging = self._engine, self._staging
        return Report(
            **self.identity._asdict(),
            **steps,
            mode=engine.mode,
            dispatch=engine.dispatch,
            can_drain=bool(engine.can_drain),
            wake_cost=getattr(engine, "wake_cost", 0.0),
            layout=live.layout,
            version=live.version,
            last_plan=live.last_plan,
            plans_committed=live.plans_committed,
            experts_moved=live.experts_moved,
            bytes_moved=staging.bytes_moved,
            expert_bytes=staging.expert_bytes,
            transfer_seconds=staging.transfer_seconds,
            token_seconds=self._token_seconds,
            step_seconds=self._step_seconds,
        )
