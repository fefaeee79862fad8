"""The entry point. What is heavy waits until a process turns out to be a worker."""

from importlib import import_module
from typing import Any

from eplb.integrations.plugin import PLANNER, engine_interface, hook, plugin_form
from eplb.integrations.vllm._policy import replace_policy

VLLM = ("vLLM", "0.33.0")


def register() -> None:
    """The `vllm.general_plugins` entry point. Does nothing unless EPLB_PLUGIN is set, and may be called again."""
    if not (form := plugin_form()):
        return
    with engine_interface(*VLLM):
        base = import_module("vllm.v1.worker.worker_base").WorkerBase
        if getattr(base, "has_eplb", False):
            return
        on_worker = replace_policy() if form == PLANNER else _hook_runtime
        hook(base, "__init__", after=lambda worker, *_, **__: on_worker(worker))
        base.has_eplb = True


def _hook_runtime(worker: Any) -> None:
    from eplb.integrations.vllm._worker import WorkerHooks

    with engine_interface(*VLLM):
        WorkerHooks(worker, VLLM)
