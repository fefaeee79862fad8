"""The runtime plug-in's settings. An engine has no flags for them, so they come from the environment."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eplb.core import InvalidArgumentError, check_choice
from eplb.formats import parse_bytes, read_placement
from eplb.wire import check_job_name

log = logging.getLogger("eplb.plugin")


def _flag(text: str) -> bool:
    words = {"1": True, "true": True, "0": False, "false": False}
    return words[text.lower()]


# By the keyword's name, which in capitals and after EPLB_ is the variable's: how to read it, and what it takes.
_Readers = Mapping[str, tuple[Callable[[str], Any], str]]
_ATTACH: _Readers = {
    "interval": (int, "a whole number of steps"),
    "vote_every": (int, "a whole number of steps"),
    "source": (str, "host or peer"),
    "staging_bytes": (lambda text: int(parse_bytes(text)), "a size such as 512MiB"),
    "checksum": (_flag, "1 or 0"),
    "timeout": (float, "seconds"),
}
_SCHEDULER: _Readers = {
    "record": (str, "a file name"),
    "observe_only": (_flag, "1 or 0"),
    "metrics_port": (int, "a port"),
    "state": (str, "a folder"),
    "options": (str, "a file name"),
}


def _read(readers: _Readers, variables: Mapping[str, str]) -> dict[str, Any]:
    values = {}
    for name, (read, expected) in readers.items():
        variable = f"EPLB_{name.upper()}"
        if text := variables.get(variable):
            try:
                values[name] = read(text)
            except (ValueError, KeyError):
                raise InvalidArgumentError(f"{variable} is {text!r:.60}; expected {expected}.") from None
    return values


@dataclass(frozen=True)
class RuntimeSettings:
    attach: Mapping[str, Any]  # keywords of `attach`
    embedded: Mapping[str, Any]  # for the scheduler that a rank starts when `scheduler` is None
    scheduler: str | None
    job: str
    layout: str | None
    dispatch: str

    @classmethod
    def from_environment(cls, variables: Mapping[str, str] = os.environ) -> "RuntimeSettings":
        scheduler, embedded = variables.get("EPLB_SCHEDULER") or None, _read(_SCHEDULER, variables)
        if scheduler and embedded:
            name = min(embedded)
            raise InvalidArgumentError(
                f"EPLB_{name.upper()} is for the embedded scheduler, but EPLB_SCHEDULER names another. "
                f"Unset it, and give that one --{name.replace('_', '-')}."
            )
        dispatch = variables.get("EPLB_DISPATCH") or "static"
        check_choice("EPLB_DISPATCH", dispatch, ("static", "level"))
        job = check_job_name(variables.get("EPLB_JOB") or "default")
        return cls(_read(_ATTACH, variables), embedded, scheduler, job, variables.get("EPLB_LAYOUT") or None, dispatch)

    def saved_layout(self, job: str, shape: tuple[int, ...], *, draft: bool) -> np.ndarray | None:
        """The layout that `job` is to boot into. `{job}` in the file's name stands for the job."""
        if self.layout is None:
            return None
        path = Path(self.layout.replace("{job}", job))
        if draft and not ("{job}" in self.layout and path.exists()):
            return None
        layout = read_placement(path, ranks=shape[1]).layout
        if layout.shape == (shape[0] + 1, *shape[1:]) and not draft and not re.search(r"-pp\d+$", job):
            log.warning("EPLB_LAYOUT: %s has one layer more than job %s. The last is left out as a draft.", path, job)
            return layout[:-1]
        if layout.shape != shape:
            raise InvalidArgumentError(
                f"EPLB_LAYOUT: {path} has {layout.shape} as (MoE layers, ranks, slots), but job {job} has {shape}. "
                "Start the engine with the ranks and redundant experts that it was made for, or make it anew with "
                "`eplb plan --format eplb`. Pipeline stages each need a file: put {job} in the name."
            )
        return layout
