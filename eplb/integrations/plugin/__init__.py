"""What the engines' plug-ins share."""

from eplb.integrations.plugin._policy import Policy, check_parameters, engine_interface, is_enabled

__all__ = ["Policy", "check_parameters", "engine_interface", "is_enabled"]
