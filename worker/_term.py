"""All of a balancer that belongs to one group of ranks. A regroup begins a new term."""

import logging
import queue
from collections.abc import Callable
from contextlib import ExitStack

from eplb.wire import TaskPayload, TaskType
from eplb.worker._daemon import WAKE
from eplb.worker._link import Link
from eplb.worker._settings import AttachOptions
from eplb.worker._slots import Slots
from eplb.worker.agree import Live, Voter
from eplb.worker.record import CountWindows, Identity, Reporter

log = logging.getLogger("eplb.worker")


class Term:
    """All ranks make it together."""

    def __init__(
        self,
        slots: Slots,
        settings: AttachOptions,
        live: Live,
        identity: Identity,
        inbox: "queue.SimpleQueue[object]",
        complain: Callable[[str], None],
    ) -> None:
        self._slots, self._inbox, self._complain, self.identity = slots, inbox, complain, identity
        self.steps, self._recording = 0, True
        # A device that runs behind its host makes ranks differ by a few steps for a moment.
        self._lag_allowed = max(4, settings.interval // 2)
        slots.wait_for_device()
        self._first_pass = slots.engine.passes()
        self.migration = slots.new_migration(live.layout, lambda: inbox.put(WAKE))
        self.migration.live = live
        self.windows = CountWindows(slots.engine, slots.device, settings.interval)
        self.reporter = Reporter(self.windows, slots.engine, slots.staging, identity)

        def connect() -> Link | None:
            if link := settings.connect(identity, slots.membership.size, inbox):
                undo.callback(link.close)
            return link

        with ExitStack() as undo:
            self.link = slots.membership.together(connect)
            self.voter = Voter(
                slots.membership,
                self.migration,
                census_every=min(settings.vote_every, settings.interval),
                wait_for_device=slots.wait_for_device,
                catch_up=self._catch_up,
                missed=self._missed,
            )
            undo.pop_all()

    def count(self, count: bool, phase: str | None, recording: bool) -> None:
        """Before the vote, since an engine may count by slot, and a commit gives the slots other experts."""
        self._recording = recording
        self._end_step(count, phase)
        if self.voter.most_steps - self.steps > self._lag_allowed:
            self._catch_up(self.voter.most_steps)

    def _end_step(self, count: bool, phase: str | None) -> None:
        self.steps += 1
        if self._recording and (block := self.windows.end_step(count, phase)) is not None:
            self._inbox.put(TaskPayload(TaskType.PROFILE, data={"window": block, "live": self.migration.live}))

    def _catch_up(self, steps: int) -> None:
        """Make up for missed calls of `step()`, so that this rank's windows end with the others'."""
        while self.steps < steps:
            self._end_step(False, None)

    def vote(self) -> None:
        first = self._first_pass
        self.voter.step(self.steps, None if first is None else (self._slots.engine.passes() or 0) - first)

    def start_afresh(self) -> None:
        """All ranks are paused between the same two passes."""
        self._first_pass = self._slots.engine.passes()
        self.voter.start_afresh()

    def _missed(self, absent: int, failures: int) -> None:
        cause = f"rank {absent} did not come in time" if absent >= 0 else "the ranks did not meet after the same pass"
        problem = f"a commit was put off: {cause}. Every rank must call step() once after each forward pass."
        if failures > 2:  # a frozen rank alone explains two
            self._complain(problem)
        elif self.identity.rank in (0, absent):
            log.warning("rank %d: %s", self.identity.rank, problem)

    def close(self) -> None:
        self.voter.close()
        if self.link:
            self.link.close()
