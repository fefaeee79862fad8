"""Our planner as the policy of vllm-ascend's model runner V2."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from eplb.core import InvalidArgumentError
from eplb.integrations.plugin import hook
from eplb.integrations.vllm import replace_policy as replace_vllms_policy
from eplb.integrations.vllm_ascend._facts import ASCEND, choose_alike_if_gathered


def replace_policy(worker: Any) -> Callable[[], None]:
    """Returns what to call once the worker has its runner."""
    replace_vllms_policy(ASCEND)(worker)

    def with_runner() -> None:
        controller = worker.model_runner.eplb
        if getattr(controller, "mode", None) == "static":
            raise InvalidArgumentError(
                "EPLB_PLUGIN=1 has nothing to plan with mode static in --additional-config. Drop one of the two."
            )
        choose_alike_if_gathered(worker)
        # vllm-ascend makes its policies itself, and never reads vLLM's list. 0.30 does, for the name "default".
        if controller.eplb_policy is not None:
            controller.eplb_policy = import_module("vllm.distributed.eplb.policy").EPLB_POLICIES["default"]()
            hook(worker, "load_model", after=lambda: _open_gate(controller.state))

    return with_runner


def _open_gate(state: Any) -> None:
    """It plans only if a flag says that there is new load, and on most chips it sets that only for its own policy."""
    if state is not None:
        hook(state, "rearrange", before=lambda *_, **__: setattr(state, "_has_fresh_recorded_load", True))
