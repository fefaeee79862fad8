"""Private: the checks behind `eplb doctor`. Loads torch."""

from eplb.doctor._examine import CHECK_NAMES, examine, examine_under_torchrun

__all__ = ["CHECK_NAMES", "examine", "examine_under_torchrun"]
