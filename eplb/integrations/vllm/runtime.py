"""The parts of vLLM's adapter on which vllm-ascend's are built. Imported by name, since it loads torch."""

from eplb.integrations.vllm._adapter import VllmAdapter, layout_of, other_methods
from eplb.integrations.vllm._tensors import _is_reloading as is_reloading

__all__ = ["VllmAdapter", "is_reloading", "layout_of", "other_methods"]
