"""How far predictions were from published runs that no constant is fitted to."""

from typing import NamedTuple

from eplb.sizing._settings import Phase


class ExpectedError(NamedTuple):
    median: float
    worst: float
    runs: int


# A test holds these to what `python benchmarks/validate_sizing.py` gives.
_TOGETHER = ExpectedError(0.58, 1.8, 17)
_APART = ExpectedError(0.05, 0.63, 22)


def expected_error(phase: Phase) -> ExpectedError:
    return _TOGETHER if phase == "aggregated" else _APART
