"""Keeping the ranks' forward passes and steps together while each generates at its own length.

Before every pass the ranks meet and say what they are doing. A rank that has nothing to compute then makes an idle
pass, since it holds experts that the others need.
"""

import copy
import enum
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
from torch import nn

from eplb.core import InvalidArgumentError
from eplb.integrations.transformers._checkpoint import import_transformers
from eplb.integrations.transformers._layer import ParallelExperts, RunningPass
from eplb.worker import Balancer, device_api

# A request that finds all ranks idle waits this long at most, until the others come to the next meeting.
_POLL_SECONDS = 0.02


class Doing(enum.IntEnum):
    DONE = 0  # at the end of its call, and waiting for the others to end theirs
    WAITING = 1  # for requests
    GENERATING = 2
    BY_HAND = 3  # a plain call of the model: the program itself keeps the ranks together, and steps


class _OwedStep(NamedTuple):
    balancer: Balancer
    steps_before: int
    counted: bool
    phase: str


class Lockstep:
    def __init__(self, model: nn.Module, base: nn.Module, layer: ParallelExperts, running: RunningPass) -> None:
        self._model, self._layer, self._running = model, layer, running
        shapes = [(name, tensor.shape[1:]) for name, tensor in model.named_parameters()]
        self._model_id = zlib.crc32(repr(shapes).encode()) // 2
        self._calls, self._calls_changed = 0, threading.Condition()
        self._owed: _OwedStep | None = None
        self._counted = True
        self._met_plain_call = False
        self._between_passes = True
        base.register_forward_pre_hook(self._before_pass)
        base.register_forward_hook(self._after_pass)

    @contextmanager
    def generating(self, counted: bool = True) -> Iterator[None]:
        """A call that every rank makes, with any number of passes. It ends when all ranks have ended theirs.

        Calls nest, also across threads: `generate_batch` makes its passes on a thread of its own.
        """
        with self._calls_changed:
            self._calls += 1
            outermost, was_counted, self._counted = self._calls == 1, self._counted, counted
        if outermost:
            self._met_plain_call = False
        try:
            try:
                yield
            except Exception:
                # One rank's bad prompt must not strand the others. Ctrl-C does not wait for them.
                if outermost:
                    self._serve_the_others()
                raise
            if outermost:
                self._serve_the_others()
        finally:
            with self._calls_changed:
                self._calls, self._counted = self._calls - 1, was_counted
                self._calls_changed.notify_all()

    def _serve_the_others(self) -> None:
        with self._calls_changed:
            self._calls_changed.wait_for(lambda: self._calls == 1)
        # After an error inside a pass the others are in the middle of it, and would not come to a meeting.
        # Nor does a rank come that calls the model by hand, once it has made its passes.
        while self._between_passes and not self._met_plain_call:
            if self.idle(Doing.DONE) is Doing.DONE:
                return
        if self._between_passes:
            self._step()

    def idle(self, doing: Doing) -> Doing:
        """Meet the others with nothing to compute, and make a pass if any of them does. Returns what they do."""
        self._begin()
        self._synchronize()
        busiest = self._meet(doing, prefills=False)
        if busiest >= Doing.GENERATING:
            self._running.idle = True
            try:
                with torch.no_grad():
                    # Through the whole model, so that a forward hook that steps runs on this rank too.
                    token = torch.zeros(1, 1, dtype=torch.int64, device=self._layer.device)
                    self._model(input_ids=token, use_cache=False)
            finally:
                self._running.idle = False
            self._synchronize()
        self._between_passes = True
        return busiest

    def _begin(self) -> None:
        if not self._between_passes:  # the last pass died, and a rank that has joined since never made it
            self._owed = None
        self._between_passes = False

    def _synchronize(self) -> None:
        # Continuous batching makes its own passes on another stream than the one that idles here.
        if api := device_api(self._layer.device):
            api.synchronize(self._layer.device)

    @torch.compiler.disable
    def _before_pass(self, *_: Any) -> None:
        if not self._running.idle:
            self._begin()
            self._meet(Doing.GENERATING if self._calls else Doing.BY_HAND, self._running.prefills)

    @torch.compiler.disable
    def _after_pass(self, *_: Any) -> None:
        self._between_passes = True

    def _meet(self, doing: Doing, prefills: bool) -> Doing:
        self._step()
        balancer = self._layer.balancer()
        balancing = balancer is not None and not balancer.health.closed
        answers = self._layer.from_all_ranks([doing, balancing, prefills, self._model_id])
        doings, balancings, prefilling, models = zip(*answers, strict=True)
        if len(set(models)) > 1:
            raise InvalidArgumentError(
                "the ranks are running different models at once. Every rank must call the same models in the same "
                "order, so an assistant model must not be expert-parallel."
            )
        busiest = Doing(max(doings))
        self._met_plain_call |= busiest is Doing.BY_HAND
        # A balancer that was closed before the others still has to answer their votes.
        if busiest is Doing.GENERATING and balancer is not None and any(balancings):
            phase = "prefill" if any(prefilling) else "decode"
            self._owed = _OwedStep(balancer, balancer.status()["steps"], self._counted, phase)
        return busiest

    def _step(self) -> None:
        """End the last pass's step, unless the program has done so. Left this late so that its hooks come first."""
        owed, self._owed = self._owed, None
        if owed and owed.balancer.status()["steps"] == owed.steps_before:
            owed.balancer.step(count=owed.counted, phase=owed.phase)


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
