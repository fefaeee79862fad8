"""What the engines' plug-ins share. `runtime` is a package of its own, since it loads torch."""

from eplb.integrations.plugin._interface import (
    PLANNER,
    RUNTIME,
    check_parameters,
    engine_interface,
    hook,
    log_through,
    plugin_form,
)
from eplb.integrations.plugin._policy import Policy

__all__ = ["PLANNER", "RUNTIME", "Policy", "check_parameters", "engine_interface", "hook", "log_through", "plugin_form"]
