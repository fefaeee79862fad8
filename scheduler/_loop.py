"""The serve loop of one job, and the queues around it."""

import logging
import queue
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from eplb.scheduler._job import Job
from eplb.scheduler._state import JobState
from eplb.scheduler._windows import Window
from eplb.wire import PARTS, Fault, Report, TaskPayload

log = logging.getLogger("eplb.scheduler")


@dataclass(frozen=True)
class Presence:
    rank: int
    connected: bool
    ranks: int | None = None
    closed: bool = False  # it left in good order


@dataclass(frozen=True)
class Heartbeat:
    rank: int


@dataclass(frozen=True)
class Upload:
    rank: int
    message: object


@dataclass(frozen=True, eq=False)
class Command:
    action: Callable[[Job, float], Any]
    answer: Future[Any] = field(default_factory=Future)


Event = Presence | Heartbeat | Upload | Command | None


class NewestQueue(queue.Queue[Any]):
    """A queue in which an item replaces the waiting one that has the same key, and goes to the back."""

    def __init__(self, key: Callable[[Any], Hashable], maxsize: int = 0) -> None:
        self._key = key
        super().__init__(maxsize)

    def _init(self, maxsize: int) -> None:
        self.queue: dict[Hashable, Any] = {}

    def _put(self, item: Any) -> None:
        key = self._key(item)
        self.queue.pop(key, None)
        self.queue[key] = item

    def _get(self) -> Any:
        return self.queue.pop(next(iter(self.queue)))


def event_key(event: Event) -> Hashable:
    """A rank has at most one waiting event of each kind, however fast it sends."""
    if isinstance(event, Upload):
        part = str(event.message.part) if isinstance(event.message, Report) else None
        return event.rank, part if part in (None, "", *PARTS) else None, isinstance(event.message, Fault)
    return (event.rank, type(event).__name__) if isinstance(event, Presence | Heartbeat) else event


def run_job(
    job: Job,
    inbox: queue.Queue[Event],
    broadcast: Callable[[TaskPayload], None],
    publish: Callable[[JobState], None],
    on_window: Callable[[Window], None] = lambda window: None,
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Run `job` until None arrives. `publish` gets a snapshot after each change, for other threads to read."""
    period = job.options.silent_seconds / 4
    review_at = clock() + period
    recorded: list[Window | None] = [None, None]
    while True:
        # Silence sends no event, so a job that has ranks also wakes to look for it.
        attended = any(rank.connected for rank in job.state.roster.ranks.values())
        try:
            events = [inbox.get(timeout=max(review_at - clock(), 0) if attended else None)]
        except queue.Empty:
            events = []
        # Take all that has come before planning, so that the plan is for the newest window.
        events += [inbox.get_nowait() for _ in range(inbox.qsize())]
        now = clock()
        for event in events:
            _guarded(job, _apply, job, event, now, publish)
            # Before planning, which skips windows and is not waited for at exit.
            recordable = _recordable(job.state, ending=event is None)
            for window in [each for each in recordable if each and each not in recorded]:
                _guarded(job, on_window, window)
            recorded = [each or before for each, before in zip(recordable, recorded, strict=True)]
            if event is None:
                return
        publish(job.state.snapshot())
        job.decide(now)
        publish(job.state.snapshot())
        while job.outbox:
            _guarded(job, broadcast, job.outbox.pop(0))
        # As of before the planner ran: heartbeats that came meanwhile are still in the inbox.
        if now >= review_at:
            job.review(now)
            review_at = now + period


def _recordable(state: JobState, ending: bool) -> tuple[Window | None, Window | None]:
    """The last whole window, and the steps after it once their own window can no longer be completed."""
    part = state.windows.last_part
    final = part and part.part == "asked" and (ending or not any(r.connected for r in state.roster.ranks.values()))
    return state.windows.last, part if final else None


def _apply(job: Job, event: Event, now: float, publish: Callable[[JobState], None]) -> None:
    match event:
        case Upload(rank, message):
            job.receive(rank, message, now)
        case Heartbeat(rank):
            job.state.roster.hear(rank, now)
        case Presence(rank, True, ranks):
            job.state.roster.join(rank, ranks, now)
        case Presence(rank, False, _, closed):
            job.state.roster.leave(rank, closed)
        case Command(action, answer) if answer.set_running_or_notify_cancel():
            try:
                result = action(job, now)
                # Before the answer, so that the status which follows a command shows it.
                publish(job.state.snapshot())
                answer.set_result(result)
            except Exception as error:
                answer.set_exception(error)


def _guarded(job: Job, function: Callable[..., None], *args: Any) -> None:
    try:
        function(*args)
    except Exception:
        log.exception("job %s: skipped a step that failed", job.name)
