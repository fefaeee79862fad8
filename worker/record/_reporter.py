"""From a closed window to the report that the scheduler gets. Runs on the daemon thread."""

from typing import NamedTuple

from eplb.wire import Report
from eplb.worker._engine import Engine
from eplb.worker.agree import Live
from eplb.worker.move import Staging
from eplb.worker.record._counting import CountBuffer, CountWindows


class Identity(NamedTuple):
    """The fields of a report that never change."""

    rank: int
    instance: int
    nodes: int
    groups: int


class Reporter:
    def __init__(self, windows: CountWindows, engine: Engine, staging: Staging, identity: Identity) -> None:
        self.windows, self.identity = windows, identity
        self._engine, self._staging = engine, staging
        self._token_seconds = 0.0

    def report(self, window: CountBuffer, live: Live) -> Report:
        """Download `window`, which was served under `live`, and hand it back to the forward thread."""
        try:
            counts = self.windows.download(window)
            index, steps, step_seconds = window.index, window.steps, window.step_seconds
        finally:
            window.with_daemon = False
        rows, seconds = self._engine.take_timings()
        self._token_seconds = seconds / rows if rows else self._token_seconds
        return Report(
            **self.identity._asdict(),
            mode=self._engine.mode,
            window=index,
            steps=steps,
            total=counts[0],
            samples=counts[1:],
            layout=live.layout,
            version=live.version,
            last_plan=live.last_plan,
            plans_committed=live.plans_committed,
            experts_moved=live.experts_moved,
            bytes_moved=self._staging.bytes_moved,
            expert_bytes=self._staging.expert_bytes,
            transfer_seconds=self._staging.transfer_seconds,
            token_seconds=self._token_seconds,
            step_seconds=step_seconds,
        )
