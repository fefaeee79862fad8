"""The one answer to whether a rank may serve, and whether it may move experts."""

import enum
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from eplb.core import InvalidArgumentError
from eplb.wire import MAX_TEXT

log = logging.getLogger("eplb.worker")


class Doubt(enum.IntEnum):
    """The gravest first."""

    LAYOUT = enum.auto()  # the slots, the tables or the other ranks may show another layout, so no pass may run
    MISPLACED = enum.auto()  # a write has put experts into other experts' slots, so no pass may run
    REPLICAS = enum.auto()  # answers would depend on the replica, so no pass may run
    WEIGHTS = enum.auto()  # some ranks may have newer weights than others, so nothing may move
    TENSORS = enum.auto()  # a move would leave a part of an expert behind, so nothing may move


class Health:
    """Everything else derives its answer from this one, at the moment when it needs it. Any thread may read it."""

    def __init__(self, rank: int = 0, shape: tuple[int, int] = (0, 0)) -> None:
        self.rank = rank
        self._doubts: dict[Doubt, str] = {}
        self._problem = self._news = ""
        self.unknown_slots = np.zeros(shape, bool)  # [layers, slots] that may not hold what the layout says
        self.stale_fill = 0  # the last fill of the host store that any rank has found its slots to differ from
        self.paused = self.reloading = False  # the second: in a pause in which the weights may change
        self.stopped = ""  # why this rank will not balance again
        self.failed = False  # it stopped because of a fault
        self.closed = False  # its threads have ended, and its buffers are free

    @property
    def may_serve(self) -> bool:
        return not self._doubts or min(self._doubts.copy(), default=Doubt.WEIGHTS) > Doubt.REPLICAS

    @property
    def may_move(self) -> bool:
        return not (self._doubts or self.paused or self.stopped)

    @property
    def reason(self) -> str:
        """The gravest doubt, or nothing."""
        return next(filter(None, map(self._doubts.get, Doubt)), "")

    @property
    def last_error(self) -> str:
        return self.reason or (self.stopped if self.failed else self._problem)

    @property
    def state(self) -> str:
        return "stopped" if self.stopped or not self.may_serve else "paused" if self.paused else "running"

    def doubts(self, doubt: Doubt) -> bool:
        return doubt in self._doubts

    def doubt(self, doubt: Doubt, reason: str) -> None:
        self._doubts[doubt] = reason

    def confirm(self, doubt: Doubt) -> None:
        self._doubts.pop(doubt, None)

    @contextmanager
    def doubt_on_error(self, doubt: Doubt, reason: str, *, writes_slots: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.doubt(doubt, reason)
            self.unknown_slots |= writes_slots
            raise

    def pause(self) -> None:
        if self.paused:
            raise InvalidArgumentError("the balancer is already paused; pauses do not nest.")
        self.paused = True

    def begin_reload(self) -> None:
        if not (self.paused or self.closed):
            raise InvalidArgumentError("a move could undo this reload. Reload inside `with balancer.paused():`.")
        self.reloading = self.paused

    def resume(self) -> None:
        self.paused = self.reloading = False

    def stop(self, reason: str, *, failed: bool) -> None:
        """Keep the live layout from now on. A commit that was already agreed on is still carried out."""
        if not self.stopped:
            self.failed, self.stopped = failed, reason
            level = logging.ERROR if failed else logging.INFO
            log.log(level, "rank %d keeps its layout and no longer balances: %s", self.rank, reason)

    def close(self) -> None:
        self.closed = True

    def note(self, problem: str, traceback: bool = False) -> None:
        """A problem that passes by itself, such as one failed copy."""
        log.warning("rank %d: %s", self.rank, problem, exc_info=traceback)
        self._problem = self._news = problem[:MAX_TEXT]

    def take_news(self) -> str:
        """For a report: a problem is told once, and a doubt for as long as it lasts."""
        news, self._news = self._news, ""
        return news or self.reason[:MAX_TEXT]
