"""What the engines' plug-ins share. `driver` and `tables` are imported by name, since they load torch."""

from eplb.integrations.plugin._interface import (
    PLANNER,
    SWITCHED_ON,
    Releases,
    check_parameters,
    hook,
    log_through,
    lora_on_experts,
    plugin_form,
)
from eplb.integrations.plugin._policy import Policy

__all__ = [
    "PLANNER",
    "SWITCHED_ON",
    "Policy",
    "Releases",
    "check_parameters",
    "hook",
    "log_through",
    "lora_on_experts",
    "plugin_form",
]
