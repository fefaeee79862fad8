"""Counts gathered into windows, and the reports made of them."""

from eplb.worker.record._counting import CountBuffer, CountWindows
from eplb.worker.record._reporter import Identity, Reporter

__all__ = ["CountBuffer", "CountWindows", "Identity", "Reporter"]
