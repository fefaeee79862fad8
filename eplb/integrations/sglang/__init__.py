"""eplb inside SGLang. SGLang imports this in every process, so it stays light."""

from eplb.integrations.sglang._register import register

__all__ = ["register"]
