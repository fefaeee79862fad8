"""eplb inside SGLang. SGLang imports this in every process, so what is heavy waits until one runs the model."""

from importlib import import_module
from typing import Any

from eplb.core import EplbError
from eplb.integrations.plugin import PLANNER, plugin_form
from eplb.integrations.sglang._policy import SGLANG, replace_algorithm

__all__ = ["register"]


def register() -> None:
    """The `sglang.srt.plugins` entry point. Does nothing unless EPLB_PLUGIN is set."""
    if not (form := plugin_form()):
        return
    if form == PLANNER:
        return replace_algorithm()
    try:
        with SGLANG.looking_inside():
            _hook_runner(import_module("sglang.srt.model_executor.model_runner").ModelRunner)
    except EplbError as error:
        # SGLang logs a plug-in's exception and serves on, here with a balancer that nobody asked for.
        raise SystemExit(f"error: {error}") from error


def _hook_runner(kind: Any) -> None:
    load = kind.initialize

    def initialize(runner: Any) -> None:
        if runner.is_draft_worker:  # SGLang gives a draft model no tables
            return load(runner)
        from eplb.integrations.sglang._adapter import take_hold

        runner.initialize = load.__get__(runner)
        take_hold(runner)
        return runner.initialize()

    kind.initialize = initialize
