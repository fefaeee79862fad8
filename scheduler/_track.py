"""How earlier predictions turned out, and the back-off that follows from it."""

import numpy as np

from eplb.core import arrivals
from eplb.scheduler._score import Scorer
from eplb.scheduler._traffic import Traffic
from eplb.scheduler._worth import Proposal

_KEPT_SHARE = 0.25  # a plan has missed when it keeps less of its predicted gain than this
_FREE_MISSES = 1  # one miss is what any shift in traffic causes
_MAX_TRIALS = 4
_CLEARLY_MORE = 3.0


class TrackRecord:
    """Compares each predicted gain with what the two layouts give on a later window.

    After misses in a row, plans are tried on paper until they have held on the next windows. That is the back-off.
    It has no timer, so it ends as soon as traffic is worth following again.
    """

    def __init__(self) -> None:
        self.gain_predicted: float | None = None
        self.gain_observed: float | None = None
        self.misses = 0
        self._watched: tuple[Proposal, bool] | None = None
        self._missed_gains = (0.0, 0.0)
        self._trials_passed = 0

    def watch(self, proposal: Proposal, *, sent: bool) -> None:
        self._watched = None if proposal.required else (proposal, sent)

    def observe(self, traffic: Traffic, live: np.ndarray, scorer: Scorer) -> None:
        if self._watched is None:
            return
        proposal, sent = self._watched
        if sent and arrivals(live, proposal.after).any():
            return  # still on its way
        before, after = (scorer.score(traffic, ids).balance for ids in (proposal.before, proposal.after))
        self._watched, self.gain_predicted, self.gain_observed = None, proposal.gain, after - before
        held = after - before >= _KEPT_SHARE * proposal.gain
        self._trials_passed = self._trials_passed + 1 if held and not sent else 0
        if sent:
            self.misses = 0 if held else self.misses + 1
            self._missed_gains = (self._missed_gains[1], proposal.gain)

    def trials_needed(self, gain: float) -> int:
        """On how many more windows plans must hold on paper before one that predicts `gain` is sent."""
        # Far more gain than the plans that missed is a real shift, not more of the same noise.
        if gain > _CLEARLY_MORE * min(self._missed_gains):
            return 0
        return max(min(self.misses - _FREE_MISSES, _MAX_TRIALS) - self._trials_passed, 0)
