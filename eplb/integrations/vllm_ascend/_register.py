"""Taking hold of one of vllm-ascend's workers, before it builds its model runner."""

from typing import Any

from eplb.integrations.plugin import PLANNER, engine_interface

ASCEND = ("vllm-ascend", "0.23.0")


def on_worker(worker: Any, form: str) -> None:
    """`form` is the value of EPLB_PLUGIN."""
    with engine_interface(*ASCEND):
        if form == PLANNER:
            from eplb.integrations.vllm_ascend._policy import replace_policy

            replace_policy(worker)
        else:
            from eplb.integrations.vllm_ascend._worker import AscendHooks

            AscendHooks(worker, ASCEND)
