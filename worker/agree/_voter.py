"""The vote on a real rank: its lock, its sockets, its store and its clock."""

import threading
import time
from collections.abc import Callable

from eplb.worker.agree._membership import Membership
from eplb.worker.agree._migration import Migration
from eplb.worker.agree._tree import Tree
from eplb.worker.agree._verdicts import Verdicts
from eplb.worker.agree._vote import Vote


class Voter:
    """All ranks make it together. `step` is for the forward thread; the rest is safe on any."""

    def __init__(
        self,
        membership: Membership,
        migration: Migration,
        *,
        census_every: int,
        wait_for_device: Callable[[], None],
        catch_up: Callable[[int], None],
        missed: Callable[[int, int], None],
    ) -> None:
        self._changed = threading.Condition()
        self._tree = Tree(membership, self._changed)
        # With these six it is the vote's `Surroundings`.
        self.now, self.send, self.decide = time.monotonic, self._tree.send, Verdicts(membership.store).decide
        self.wait_for_device, self.catch_up, self.missed = wait_for_device, catch_up, missed
        rank, size, timeout = membership.rank, membership.size, membership.timeout
        self._vote = Vote(rank, size, migration, self, census_every=census_every, timeout=timeout)
        self._tree.start(self._vote)
        self.refresh()

    @property
    def in_doubt(self) -> bool:
        """Whether an error took this rank from a meeting before it had acted on the verdict."""
        return self._vote.in_doubt and not self._vote.at_meeting

    @property
    def most_steps(self) -> int:
        """That any rank had counted a while ago."""
        return self._vote.order.steps

    def step(self, steps: int, passes: int | None) -> None:
        with self._changed:
            if self._vote.count(steps, passes):
                self._attend()

    def _attend(self) -> None:
        needs, reply = self._vote.attend(), None
        try:
            while True:
                try:
                    need = needs.send(reply)
                except StopIteration:
                    return
                if not callable(need):
                    self._changed.wait(need)
                    continue
                self._changed.release()
                try:
                    reply = need()
                finally:
                    self._changed.acquire()
        finally:
            needs.close()
            self._changed.notify_all()

    def refresh(self) -> None:
        with self._changed:
            self._vote.refresh()
            self._changed.notify_all()

    def set_available(self, available: bool) -> None:
        """After a call with False, no rank commits until one with True."""
        with self._changed:
            self._vote.available = available
            self.refresh()
            self._changed.wait_for(lambda: not self._vote.at_meeting)

    def start_afresh(self) -> None:
        with self._changed:
            self._vote.start_afresh()

    def close(self) -> None:
        self.set_available(False)
        self._tree.close()
