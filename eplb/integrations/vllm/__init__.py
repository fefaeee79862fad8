"""eplb inside vLLM."""

from eplb.integrations.vllm._policy import register

__all__ = ["register"]
