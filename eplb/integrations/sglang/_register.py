"""The entry point. What is heavy waits until a process turns out to run the model."""

from importlib import import_module
from typing import Any

from eplb.core import EplbError
from eplb.integrations.plugin import PLANNER, engine_interface, hook, plugin_form
from eplb.integrations.sglang._algorithm import SGLANG, replace_algorithm


def register() -> None:
    """The `sglang.srt.plugins` entry point. Does nothing unless EPLB_PLUGIN is set."""
    if not (form := plugin_form()):
        return
    if form == PLANNER:
        return replace_algorithm()
    try:
        with engine_interface(*SGLANG):
            runner = import_module("sglang.srt.model_executor.model_runner").ModelRunner
            hook(runner, "initialize", before=_refuse_unsupported, after=_start_runtime)
    except EplbError as error:
        # SGLang logs a plug-in's exception and serves on, here with a balancer that nobody asked for.
        raise SystemExit(f"error: {error}") from error


def _refuse_unsupported(runner: Any) -> None:
    with engine_interface(*SGLANG):
        from eplb.integrations.sglang._runner import refuse_unsupported

        refuse_unsupported()


def _start_runtime(runner: Any) -> None:
    from eplb.integrations.sglang._runner import RunnerHooks

    if not runner.is_draft_worker:  # SGLang gives a draft model no tables
        RunnerHooks(runner)
