"""eplb inside vllm-ascend, which has a balancer of its own in place of vLLM's. The vLLM plug-in calls this."""

from typing import Any

from eplb.integrations.plugin import PLANNER, hook, log_through
from eplb.integrations.plugin.driver import Driver
from eplb.integrations.vllm_ascend._adapter import ASCEND, AscendAdapter


def on_worker(worker: Any, form: str) -> None:
    """Before the worker builds its model runner. `form` is the value of EPLB_PLUGIN."""
    with ASCEND.looking_inside():
        if form == PLANNER:
            from eplb.integrations.vllm_ascend._policy import replace_policy

            return replace_policy(worker)
        log_through("vllm")
        return hook(worker, "init_device", after=lambda: Driver(AscendAdapter(worker)))
