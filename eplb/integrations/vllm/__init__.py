"""eplb inside vLLM. vLLM imports this in every process, so it stays light."""

from eplb.integrations.vllm._register import register

__all__ = ["register"]
