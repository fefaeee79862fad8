"""eplb inside vllm-ascend, which has a balancer of its own in place of vLLM's. The vLLM plug-in calls this."""

from eplb.integrations.vllm_ascend._register import on_worker

__all__ = ["on_worker"]
