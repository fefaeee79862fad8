"""The whole runtime inside an engine that routes and counts by slot."""

from eplb.integrations.plugin.runtime._balancers import Balancers
from eplb.integrations.plugin.runtime._settings import RuntimeSettings
from eplb.integrations.plugin.runtime._slot_engine import SlotEngine, replica_slots

__all__ = ["Balancers", "RuntimeSettings", "SlotEngine", "replica_slots"]
