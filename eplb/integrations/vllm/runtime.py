"""The parts of vLLM's adapter on which vllm-ascend's are built. Imported by name, since it loads torch."""

from eplb.integrations.vllm._adapter import StateEngine, VllmAdapter, other_methods
from eplb.integrations.vllm._tensors import _is_reloading as is_reloading

__all__ = ["StateEngine", "VllmAdapter", "is_reloading", "other_methods"]
