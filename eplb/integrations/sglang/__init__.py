"""eplb inside SGLang."""

from eplb.integrations.sglang._algorithm import register

__all__ = ["register"]
