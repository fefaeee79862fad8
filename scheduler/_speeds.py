"""Finding ranks that are steadily slower than the others, from their own timings."""

from collections import deque

import numpy as np

from eplb.scheduler._windows import Window

_WINDOWS = 6  # in a row, all of which must agree
_CLEARLY_SLOWER = 1.2
_SLOWEST = 20.0


class RankSpeeds:
    """Time per token alone would mislead: a rank with few tokens spreads its fixed costs over fewer of them.

    Whatever the fixed costs, a rank's slowness lies between its time per token and its time in all, each against a
    normal rank's. The estimate moves only when it falls outside those bounds.
    """

    def __init__(self, ranks: int) -> None:
        self._slowness = np.ones(ranks)
        self._bounds: deque[np.ndarray] = deque(maxlen=_WINDOWS)  # [2, ranks]: least and most

    @property
    def speeds(self) -> tuple[float, ...]:
        """Each rank's, with 1 for normal; nothing unless some rank is slow."""
        slow = self._slowness >= _CLEARLY_SLOWER
        return tuple(np.where(slow, 1 / self._slowness, 1.0).round(2).tolist()) if slow.any() else ()

    def observe(self, window: Window) -> None:
        rows, per_row = np.array([(r.timed_rows, r.token_seconds) for _, r in sorted(window.reports.items())], float).T
        timed = rows * per_row > 0
        if timed.sum() < 2:
            return
        by_pace = np.flatnonzero(timed)[per_row[timed].argsort(kind="stable")]
        normal = by_pace[(len(by_pace) - 1) // 2]
        ratios = np.stack([per_row / per_row[normal], rows * per_row / (rows * per_row)[normal]])
        self._bounds.append(np.where(timed, np.sort(ratios, 0), [[0.0], [np.inf]]))
        if len(self._bounds) == _WINDOWS:
            bounds = np.array(self._bounds)
            self._slowness = self._slowness.clip(bounds[:, 0].min(0), bounds[:, 1].max(0)).clip(1, _SLOWEST)
