"""The entry point. What is heavy waits until a process turns out to be a worker."""

from importlib import import_module
from importlib.util import find_spec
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
        # vllm-ascend runs on an older vLLM and has a balancer of its own, so there only a worker can tell what fits.
        planner = replace_policy() if form == PLANNER and find_spec("vllm_ascend") is None else None

        def on_worker(worker: Any, *_: Any, **__: Any) -> None:
            if type(worker).__module__.startswith("vllm_ascend"):
                return import_module("eplb.integrations.vllm_ascend").on_worker(worker, form)
            with engine_interface(*VLLM):
                if form == PLANNER:
                    (planner or replace_policy())(worker)
                else:
                    import_module("eplb.integrations.vllm._worker").WorkerHooks(worker, VLLM)

        hook(base, "__init__", after=on_worker)
        base.has_eplb = True
