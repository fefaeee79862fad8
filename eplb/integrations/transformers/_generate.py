"""Putting transformers' ways to generate in lockstep."""

import copy
import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from eplb.core import InvalidArgumentError
from eplb.integrations.transformers._checkpoint import import_transformers
from eplb.integrations.transformers._lockstep import Doing, Lockstep

# A request that finds all ranks idle waits this long at most, until the others come to the next meeting.
_POLL_SECONDS = 0.02


class _ServingWait(threading.Event):
    """The event on which a manager without requests sleeps. It computes for the other ranks instead."""

    def __init__(self, lockstep: Lockstep) -> None:
        super().__init__()
        self._lockstep = lockstep

    def wait(self, timeout: float | None = None) -> bool:
        return self._lockstep.idle(Doing.WAITING) >= Doing.GENERATING or super().wait(_POLL_SECONDS)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any], *first: Any) -> None:
    """On the instance only, so that the model keeps its class and other models are left alone."""
    original = getattr(owner, name)
    setattr(owner, name, update_wrapper(partial(wrapper, original, *first), original))


def _together(original: Callable[..., Any], lockstep: Lockstep, counted: bool, /, *args: Any, **kwargs: Any) -> Any:
    with lockstep.generating(counted):
        return original(*args, **kwargs)


def _without_graphs(config: Any) -> Any:
    wanted = config.use_cuda_graph
    if any(wanted) if isinstance(wanted, tuple) else wanted:
        raise InvalidArgumentError(
            "an expert-parallel model sends messages that vary in size, so no graph can hold it. "
            "Leave use_cuda_graph unset."
        )
    config = copy.copy(config)
    config.use_cuda_graph = False
    return config


def _manager(
    original: Callable[..., Any],
    lockstep: Lockstep,
    /,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    config = (
        continuous_batching_config
        or getattr(generation_config, "continuous_batching_config", None)
        or import_transformers().ContinuousBatchingConfig()
    )
    manager = original(generation_config, _without_graphs(config), *args, **kwargs)
    if not isinstance(manager._wake_up_loop, _ServingWait):  # noqa: SLF001  a kept manager comes back
        manager._wake_up_loop = _ServingWait(lockstep)  # noqa: SLF001
        _wrap(manager, "_run_generation_loop", _together, lockstep, True)
        for making_dummy_passes in ("warmup", "_get_batch_processor"):
            _wrap(manager, making_dummy_passes, _together, lockstep, False)
    return manager


def generate_in_lockstep(model: Any, lockstep: Lockstep) -> None:
    for name in ("generate", "generate_batch"):
        if hasattr(model, name):
            _wrap(model, name, _together, lockstep, True)
    if hasattr(model, "init_continuous_batching"):
        _wrap(model, "init_continuous_batching", _manager, lockstep)
