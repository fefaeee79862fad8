"""A running job, and the queues that each of its ranks holds while it is connected."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import TimeoutError as NoAnswerError
from dataclasses import dataclass, replace
from typing import Any

from eplb.core import FormatError, ProtocolError, SchedulerError
from eplb.scheduler._health import Circumstances, ranks_seen
from eplb.scheduler._job import Job
from eplb.scheduler._keeper import Keeper, Kept
from eplb.scheduler._logs import JOB_THREAD
from eplb.scheduler._loop import Command, Heartbeat, NewestQueue, Presence, Upload, event_key, run_job
from eplb.scheduler._recorder import Recorder
from eplb.scheduler._state import JobState
from eplb.scheduler._status import job_status
from eplb.wire import COMMAND_SECONDS, MAX_RANKS, POLL_SECONDS, Connection, TaskPayload, TaskType, preencode

log = logging.getLogger("eplb.scheduler")

MAX_INSTRUCTIONS = 16  # waiting for one rank, besides its newest plan
MAX_CONNECTIONS_PER_RANK = 8
LEASE_SECONDS = 30.0  # a rank that has made no call for this long may be replaced
_HANDOVER_SECONDS = 1.0  # for a dead holder's connections to be noticed
_RETRY_SECONDS = 5.0  # after the state could not be saved


@dataclass(frozen=True)
class Claim:
    """What a rank says of itself when it connects."""

    rank: int
    ranks: int | None
    token: str  # the same on all connections of one session
    instance: int  # the start of the engine; 0 if the rank does not say
    epoch: int  # grows each time that engine regroups
    says_goodbye: bool  # release 0.1.0 does not, so its ranks are taken to have closed however they leave

    @classmethod
    def from_hello(cls, hello: dict[Any, Any]) -> "Claim":
        rank, ranks = hello["rank"], hello.get("ranks")
        size = ranks or MAX_RANKS
        if not (isinstance(rank, int) and isinstance(size, int) and 0 <= rank < size <= MAX_RANKS):
            raise SchedulerError(f"there is no rank {rank!r:.20} of {size!r:.20}; a job has at most {MAX_RANKS} ranks.")
        instance, epoch = hello.get("instance", 0), hello.get("epoch", 0)
        if not (isinstance(instance, int) and isinstance(epoch, int)):
            raise ProtocolError(f"its instance and epoch are {instance!r:.20} and {epoch!r:.20}, not whole numbers.")
        return cls(rank, ranks or None, str(hello.get("token")), instance, epoch, bool(hello.get("goodbye")))

    def follows(self, other: "Claim") -> bool:
        """Whether this is a later group of the same engine."""
        return self.instance == other.instance != 0 and self.epoch > other.epoch

    def clashes(self, other: "Claim") -> bool:
        same_seat = self.rank == other.rank and self.token != other.token
        return same_seat or (None not in (self.ranks, other.ranks) and self.ranks != other.ranks)


class InstructionQueue:
    def __init__(self, on_call: Callable[[], None]) -> None:
        self._on_call = on_call
        self._items = NewestQueue(lambda item: item[0])

    def get(self, timeout: float) -> object:
        self._on_call()
        return self._items.get(timeout=min(timeout, POLL_SECONDS))[1]

    def put(self, item: object) -> None:
        if isinstance(item, TaskPayload) and item.task_type is TaskType.UPDATE_LAYOUT:
            self.put_plan(item)
        elif self.qsize() >= MAX_INSTRUCTIONS:
            raise queue.Full(f"{MAX_INSTRUCTIONS} instructions are waiting, so the rank is not reading them.")
        else:
            self._items.put((object(), item))

    def put_plan(self, plan: object, kind: TaskType = TaskType.UPDATE_LAYOUT) -> None:
        """Replaces the waiting instruction of its kind."""
        self._items.put((kind, plan))

    def qsize(self) -> int:
        return self._items.qsize()


class UploadQueue:
    def __init__(self, runner: "Runner", rank: int, on_call: Callable[[], None]) -> None:
        self._runner, self._rank, self._on_call = runner, rank, on_call
        self.closed = False

    def put(self, message: object) -> str:
        """Returns why the rank's previous message was dropped, if it was, so that its own log says so too."""
        self._on_call()
        state = self._runner.snapshot.roster.ranks.get(self._rank)
        refusal = state.refusal if state else ""
        self._runner.inbox.put(Upload(self._rank, message))
        return refusal

    def goodbye(self) -> None:
        """The rank is closing in good order."""
        self.closed = True

    def qsize(self) -> int:
        with self._runner.inbox.mutex:
            return sum(isinstance(e, Upload) and e.rank == self._rank for e in self._runner.inbox.queue.values())


class Seat:
    """One rank's claim: fresh queues, and the connections that may use them."""

    def __init__(self, runner: "Runner", claim: Claim) -> None:
        self.rank, self.claim = claim.rank, claim
        self.connections: set[Connection] = set()
        self.last_call = time.monotonic()
        self.instructions = InstructionQueue(self._beat)
        self.uploads = UploadQueue(runner, claim.rank, self._touch)
        self._inbox = runner.inbox

    def _touch(self) -> None:
        self.last_call = time.monotonic()

    def _beat(self) -> None:
        self._touch()
        self._inbox.put(Heartbeat(self.rank))


class Runner:
    """A job with a thread of its own, so that one job's planner never holds up another."""

    def __init__(self, job: Job, recorder: Recorder | None, keeper: Keeper) -> None:
        self.job, self._recorder, self._keeper = job, recorder, keeper
        self._kept = keeper.jobs.get(job.name) or Kept(job.state.wishes)
        self._retry_at = 0.0
        self.circumstances = Circumstances(job.options, time.monotonic() if self._kept.attached else None)
        self.snapshot = job.state.snapshot()
        self.inbox = NewestQueue(event_key)
        self.seats: dict[int, Seat] = {}
        self._changed = threading.Condition()
        self._closed = False
        arguments = (job, self.inbox, self._broadcast, self._publish, *([recorder.add] if recorder else []))
        self.thread = threading.Thread(target=run_job, args=arguments, name=JOB_THREAD + job.name, daemon=True)
        self.thread.start()

    def claim(self, connection: Connection, claim: Claim) -> Seat:
        rank, ranks, expected = claim.rank, claim.ranks, self.job.options.world_size
        if expected and not claim.epoch and (rank >= expected or ranks not in (None, expected)):
            has = f"{ranks} ranks" if ranks else f"a rank {rank}"
            raise SchedulerError(f"the job has {has}, but the scheduler has --world_size {expected}. Drop it.")

        def rival() -> Claim | None:
            live = (seat for seat in self.seats.values() if time.monotonic() - seat.last_call < LEASE_SECONDS)
            return next((seat.claim for seat in live if claim.clashes(seat.claim)), None)

        with self._changed:
            self._follow_regroup(claim)
            if not self._changed.wait_for(lambda: not rival(), _HANDOVER_SECONDS) and (holder := rival()):
                held = f"rank {rank} is" if holder.rank == rank else f"a group of {holder.ranks} ranks is"
                raise SchedulerError(
                    f"refused by the scheduler: {held} already connected to job {self.job.name}. "
                    "Stop the other engine, or give this one its own job name (EPLB_JOB)."
                )
            if self._closed:
                raise ConnectionAbortedError  # the rank tries again, as after any lost connection
            seat = self.seats.get(rank)
            if seat is None or seat.claim.token != claim.token:
                # Rivals that are still here have let their lease run out.
                for lapsed in [other for other in self.seats.values() if claim.clashes(other.claim)]:
                    self.release(lapsed)
                seat = self.seats[rank] = Seat(self, claim)
                self.inbox.put(Presence(rank, True, ranks))
            if len(seat.connections) >= MAX_CONNECTIONS_PER_RANK:
                raise SchedulerError(f"rank {rank} is past the limit of {MAX_CONNECTIONS_PER_RANK} calls at a time.")
            seat.connections.add(connection)
            return seat

    def _follow_regroup(self, claim: Claim) -> None:
        """A new group takes all seats at once, since a rank that it left behind may never give up its own."""
        for seat in list(self.seats.values()):
            if seat.claim.follows(claim):
                raise SchedulerError(
                    f"refused by the scheduler: job {self.job.name} has regrouped since this rank joined. "
                    "Give it the new group with regroup(), or stop it."
                )
            if claim.follows(seat.claim):
                seat.uploads.goodbye()
                self.release(seat)

    def release(self, seat: Seat) -> None:
        """End a claim as soon as one of its connections ends: a plan may have been lost with it."""
        with self._changed:
            while seat.connections:
                seat.connections.pop().interrupt()
            # Wakes the thread that is waiting for an instruction.
            seat.instructions.put_plan(None)
            if self.seats.get(seat.rank) is seat:
                del self.seats[seat.rank]
                closed = seat.uploads.closed or not seat.claim.says_goodbye
                self.inbox.put(Presence(seat.rank, False, closed=closed))
                self._changed.notify_all()

    def _publish(self, snapshot: JobState) -> None:
        # First, so that no plan leaves and no command is answered before a restart would know of it.
        self._save(snapshot)
        self.snapshot = snapshot

    def _save(self, state: JobState) -> None:
        failed = self.circumstances.unsaved
        attached = bool(ranks_seen(state, closed=False)) if state.roster.ranks else self._kept.attached
        changed = state.wishes is not self._kept.wishes or attached != self._kept.attached
        if self._closed or not (changed or (failed and time.monotonic() >= self._retry_at)):
            return
        self._kept, self._retry_at, cause = Kept(state.wishes, attached), time.monotonic() + _RETRY_SECONDS, ""
        try:
            self._keeper.keep(state.name, self._kept)
        except FormatError as error:
            cause = str(error)
        if cause and cause != failed:
            log.error("job %s: its state is not saved, which will be tried again: %s", state.name, cause)
        self.circumstances = replace(self.circumstances, unsaved=cause)

    def status(self, now: float) -> dict[str, Any]:
        return job_status(self.snapshot, now, self.circumstances)

    def _broadcast(self, payload: TaskPayload) -> None:
        encoded = preencode(payload)
        for seat in list(self.seats.values()):
            seat.instructions.put_plan(encoded, payload.task_type)

    def ask(self, action: Callable[[Job, float], Any]) -> Any:
        command = Command(action)
        self.inbox.put(command)
        try:
            return command.answer.result(COMMAND_SECONDS - 5)
        except NoAnswerError:
            outcome = "was dropped" if command.answer.cancel() else "is still running"
            raise SchedulerError(f"the planner of job {self.job.name} is busy, and the command {outcome}.") from None

    def order(self, action: Callable[[Job, float], dict[str, Any]]) -> dict[str, Any]:
        """`ask` for a change that --state keeps. The answer warns if it could not."""
        self._retry_at = 0.0
        answer: dict[str, Any] = self.ask(action)
        if cause := self.circumstances.unsaved:
            return answer | {"warning": f"this is in force, but a restart of the scheduler would lose it: {cause}"}
        return answer

    def close(self) -> None:
        """Raises if the recording cannot be saved."""
        with self._changed:
            self._closed = True
            for seat in list(self.seats.values()):
                self.release(seat)
        self.inbox.put(None)
        # A planner in mid-run is not waited for; its thread is a daemon.
        self.thread.join(1)
        if self._recorder:
            self._recorder.close()
