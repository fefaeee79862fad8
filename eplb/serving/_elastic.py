"""`eplb run --elastic`: the parent that notices a dead rank, forms the next group and starts a replacement."""

import json
import queue
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from eplb.core import EplbError, RankError
from eplb.serving._config import RunConfig
from eplb.serving._processes import Events, start_rank, stop_ranks

Progress = Callable[[dict[str, Any]], None]

# A rank whose pass failed may speak before the parent has seen why.
_SECONDS_TO_EXPLAIN = 5.0


@dataclass
class _Member:
    process: "subprocess.Popen[str]"
    port: int  # where it serves the store, should it become rank 0
    descriptor: int
    ready: bool = False
    dead: bool = False
    result: dict[str, Any] | None = None

    def tell(self, **order: Any) -> None:
        with suppress(BrokenPipeError):  # its end is an event of its own
            print(json.dumps(order), file=self.process.stdin, flush=True)


@dataclass
class _Change:
    """From the moment that a rank died or joined, to the first pass that every rank of the new group completed."""

    cause: str
    began: float = field(default_factory=time.monotonic)
    moved: list[int] = field(default_factory=list)


class ElasticRanks:
    def __init__(self, config: RunConfig) -> None:
        self._config, self._events = config, Events()
        self._members: list[_Member] = []
        self._group: list[_Member] = []
        self._generation, self._error = 0, 0.0
        self._change: _Change | None = None
        self._regroups: list[dict[str, Any]] = []
        self._stalled: tuple[float, str] | None = None
        self._ending = False
        self._answers: dict[int, list[list[Any]]] = {}  # by batch; kept here, so that they outlive their rank

    def __enter__(self) -> "ElasticRanks":
        for _ in range(self._config.ranks):
            self._start()
        return self

    def __exit__(self, *_: object) -> None:
        stop_ranks([member.process for member in self._members])

    def _start(self) -> _Member:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            process = start_rank(len(self._members), [listener.fileno()], self._events)
            self._members.append(_Member(process, listener.getsockname()[1], listener.fileno()))
        return self._members[-1]

    def _brief(self, member: _Member) -> None:
        arguments = self._arguments | {"descriptor": member.descriptor, "seed": self._members.index(member)}
        member.tell(entry="eplb.serving.rank:serve_elastically", arguments=arguments, elastic=True)

    def run(self, scheduler: str | None, key: str | None, progress: Progress) -> dict[str, Any]:
        self._arguments, self._progress = {"config": asdict(self._config), "scheduler": scheduler, "key": key}, progress
        for member in self._members:
            self._brief(member)
        while not self._ending or any(not each.dead and each.result is None for each in self._group):
            try:
                number, kind, value = self._events.get(timeout=_SECONDS_TO_EXPLAIN)
                self._hear(self._members[number], kind, value)
            except queue.Empty:
                pass
            if self._stalled and time.monotonic() > self._stalled[0] + _SECONDS_TO_EXPLAIN:
                raise RankError(f"a pass failed although no rank died: {self._stalled[1]}")
        return self._summary([member.result for member in self._group if member.result])

    def _hear(self, member: _Member, kind: str, value: Any) -> None:
        if kind == "progress":
            self._progress(value)
        elif kind == "error":
            self._error = max(self._error, value)
        elif kind == "answered":
            self._answers[value["batch"]] = value["texts"]
        elif kind == "ready":
            member.ready = True
            self._form_group("a replacement joined" if self._generation else "the start")
        elif kind == "ended":
            self._bury(member)
        elif kind == "serving":
            self._note_serving(**value)
        elif kind == "stalled":
            if value["generation"] == self._generation and not any(each.dead for each in self._group):
                self._stalled = self._stalled or (time.monotonic(), value["reason"])
        elif kind == "result":
            member.result, self._ending, self._stalled = value, True, None
            for other in self._group:
                other.tell(stop=True)
        elif kind == "refused":
            raise EplbError(value)
        else:
            raise RankError(f"a rank failed: {value}")

    def _bury(self, member: _Member) -> None:
        member.dead, self._stalled = True, None
        if self._ending:
            return
        if member not in self._group or all(each.dead for each in self._group):
            who = "every rank died" if member in self._group else "a rank died before it had joined"
            raise RankError(f"{who}; the last ended with status {member.process.wait()}.")
        cause = f"rank {self._group.index(member)} died"
        self._change = self._change or _Change(cause)
        self._form_group(cause)
        self._brief(self._start())

    def _form_group(self, cause: str) -> None:
        """Survivors keep their order and newcomers come last, so the store's host changes only if it dies."""
        group = [member for member in self._group if not member.dead]
        group += [member for member in self._members if member.ready and not member.dead and member not in group]
        if self._ending or (not self._generation and len(group) < self._config.ranks):
            return
        if len(group) * self._config.slots < self._config.experts:
            self._progress({"phase": f"{cause}: {len(group)} ranks cannot hold the experts; waiting for more"})
            return
        self._group, self._generation, self._stalled = group, self._generation + 1, None
        self._change = self._change or _Change(cause)
        self._change.moved = []
        waiting = [batch for batch in range(self._config.batches) if batch not in self._answers]
        for rank, member in enumerate(group):
            place = {"generation": self._generation, "rank": rank, "ranks": len(group), "port": group[0].port}
            member.tell(place=place, batches=waiting[rank :: len(group)])

    def _note_serving(self, generation: int, moved: int) -> None:
        change, ranks = self._change, len(self._group)
        if generation != self._generation or change is None:
            return
        change.moved.append(moved)
        if len(change.moved) < ranks:
            return
        self._change, pause, moved = None, time.monotonic() - change.began, sum(change.moved)
        text = f"serving on {ranks} ranks, processes {' '.join(str(member.process.pid) for member in self._group)}"
        if generation > 1:
            self._regroups.append(
                {"cause": change.cause, "ranks": ranks, "pause_seconds": pause, "experts_moved": moved}
            )
            text = f"{change.cause}: {moved} experts moved in a pause of {pause:.2f} s; {text}"
        self._progress({"phase": text, "keep": True})

    def _summary(self, results: list[dict[str, Any]]) -> dict[str, Any]:
        verified = self._config.verify
        summary = {
            "ranks": len(results),
            "mode": self._config.mode,
            **{name: max(result[name] for result in results) for name in ("steps", "seconds", "plans_committed")},
            **{name: sum(result[name] for result in results) for name in ("experts_moved", "bytes_moved")},
            "max_abs_error": self._error if verified else None,
            "tolerance": 1e-4 if verified else None,
            "layouts_agree": len({result["layout_id"] for result in results}) == 1,
            "regroups": self._regroups,
            "rank_load_after": [result["rows"] for result in results],
            "warnings": [f"rank {each['rank']}: {each['last_error']}" for each in results if each["last_error"]],
        }
        if self._config.model:
            summary["outputs"] = self._config.outputs(text for texts in self._answers.values() for text in texts)
            if unfinished := len(self._config.prompts) - len(summary["outputs"]):
                summary["warnings"].append(
                    f"--steps left {unfinished} of {len(self._config.prompts)} prompts unanswered"
                )
        return summary
