"""Recording a job's load to a file, off the planning thread."""

import logging
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np

import eplb
from eplb.core import EplbError
from eplb.formats import write_recording
from eplb.scheduler._windows import Window

log = logging.getLogger("eplb.scheduler")

MAX_STEPS = 4096
MAX_BYTES = 128 << 20
SAVE_SECONDS = 30.0


class Recorder:
    """Keeps the newest sampled steps, and saves them every so often and at the end."""

    def __init__(self, path: Path) -> None:
        self._path = self._named = path
        self._steps: deque[np.ndarray] = deque()
        self._unsaved = False
        self._lock = threading.Lock()
        self._saving = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._save_periodically, name="eplb-recorder", daemon=True).start()

    def add(self, window: Window) -> None:
        if not window.total.any():
            return
        steps = np.rint(window.traffic.steps).clip(max=np.iinfo(np.int32).max).astype(np.int32)
        if not self._steps or self._steps[0].shape != steps[0].shape:
            self._save()
            self._begin(steps[0])
        with self._lock:
            self._steps.extend(steps)
            self._unsaved = True

    def _begin(self, step: np.ndarray) -> None:
        """Continue the file if it is a recording of this shape; any other file is left alone."""
        earlier = np.empty(0)
        path, attempt = self._named, 1
        while path.is_file() and path.stat().st_size:
            with suppress(EplbError):
                if (found := eplb.formats.read_load(path)).shape[1:] == step.shape:
                    earlier = found
                    break
            attempt += 1
            path = self._named.with_name(f"{self._named.stem}-{attempt}{self._named.suffix}")
        if path != self._named:
            log.warning("%s is not a recording of this model, so recording to %s", self._named, path)
        with self._saving, self._lock:
            self._path = path
            self._steps = deque(earlier.astype(np.int32), min(MAX_STEPS, MAX_BYTES // step.nbytes))

    def _save_periodically(self) -> None:
        while not self._closed.wait(SAVE_SECONDS):
            self._save()

    def _save(self) -> None:
        with self._saving:
            with self._lock:
                steps, self._unsaved = list(self._steps) if self._unsaved else [], False
            if not steps:
                return
            try:
                write_recording(self._path, np.stack(steps))
            except EplbError as error:
                log.error("recording failed, and will be tried again: %s", error)
                self._unsaved = True

    def close(self) -> None:
        self._closed.set()
        self._save()
