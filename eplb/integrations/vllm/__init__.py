"""eplb inside vLLM. vLLM imports this in every process, so what is heavy waits until one turns out to be a worker."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from eplb.integrations.plugin import PLANNER, hook, plugin_form
from eplb.integrations.vllm._policy import VLLM, replace_policy

__all__ = ["register"]


def register() -> None:
    """The `vllm.general_plugins` entry point. Does nothing unless EPLB_PLUGIN is set, and may be called again."""
    if not (form := plugin_form()):
        return
    with VLLM.looking_inside():
        base = import_module("vllm.v1.worker.worker_base").WorkerBase
        if getattr(base, "has_eplb", False):
            return
        # vllm-ascend runs on an older vLLM and has a balancer of its own, so there only a worker can tell what fits.
        planner = replace_policy() if form == PLANNER and find_spec("vllm_ascend") is None else None

        def on_worker(worker: Any, *_: Any, **__: Any) -> None:
            if type(worker).__module__.startswith("vllm_ascend"):
                from eplb.integrations import vllm_ascend

                return vllm_ascend.on_worker(worker, form)
            with VLLM.looking_inside():
                if form == PLANNER:
                    return (planner or replace_policy())(worker)
                from eplb.integrations.vllm._adapter import take_hold

                return take_hold(worker)

        hook(base, "__init__", after=on_worker)
        base.has_eplb = True
