"""The one state of a balancer, which the slots that it manages consult too."""

import enum
import weakref

from eplb.core import InvalidArgumentError


class State(enum.Enum):
    RUNNING = enum.auto()
    PAUSED = enum.auto()  # and the weights stay as they are
    RELOADING = enum.auto()  # paused, and the weights may change
    CLOSED = enum.auto()  # its threads have ended, and step() does nothing


class Lifecycle:
    """Pausing and closing both happen under the daemon thread's gate, so they never overlap."""

    def __init__(self, holder: object) -> None:
        self.holder = weakref.ref(holder)
        self.state = self._before_pause = State.RUNNING

    @property
    def paused(self) -> bool:
        return self.state in (State.PAUSED, State.RELOADING)

    @property
    def closed(self) -> bool:
        return self.state is State.CLOSED

    def pause(self, weights_change: bool) -> None:
        self._before_pause, self.state = self.state, State.RELOADING if weights_change else State.PAUSED

    def resume(self) -> None:
        self.state = self._before_pause

    def close(self) -> None:
        self.state = State.CLOSED

    def retire(self) -> bool:
        """Whether another balancer may take the slots."""
        return self.closed

    def allow_reload(self) -> None:
        if self.paused:
            self.state = State.RELOADING
        elif not self.closed:
            raise InvalidArgumentError("a move could undo this reload. Reload inside `with balancer.paused():`.")
