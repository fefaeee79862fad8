"""Stepping the balancer from inside a MindIE-SD model."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import nn

from eplb import worker
from eplb.integrations.mindiesd._modules import DynamicDispatcher

log = logging.getLogger("eplb.worker")

_CHECKS_WITHOUT_A_STEP = 100


class StepFinder:
    """Finds where a step ends in a model that never says so.

    Experts switch only outside the layers' `forward`, so the maps and the weights agree wherever a layer reads them.
    The methods are kept out of compiled graphs: their state differs at every layer, and each value would recompile.
    """

    def __init__(self, balancer: worker.Balancer, module: nn.Module, layers: list[Any]) -> None:
        self._balancer = balancer
        self._dispatchers: list[DynamicDispatcher] = [layer.dispatcher for layer in layers]
        self._checked: set[DynamicDispatcher] = set()
        self._checks = 0
        # Wrapped rather than hooked, since a direct call of `forward` skips hooks.
        for part in dict.fromkeys([*layers, module]):
            part.forward = self._around(part.forward, getattr(part, "dispatcher", None), part is module)

    @torch.compiler.disable
    def check(self, dispatcher: DynamicDispatcher) -> None:
        self._checked.add(dispatcher)
        self._checks += 1
        if self._checks == _CHECKS_WITHOUT_A_STEP * len(self._dispatchers):
            log.warning(
                "nothing is balanced: check_consistency() runs outside the forward of the module and its layers"
            )

    def _around(self, forward: Callable[..., Any], dispatcher: object, outermost: bool) -> Callable[..., Any]:
        @wraps(forward)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            self._before(dispatcher)
            output = forward(*args, **kwargs)
            self._after(outermost)
            return output

        return wrapped

    @torch.compiler.disable
    def _before(self, dispatcher: object) -> None:
        # A pass that skipped layers, as a diffusion cache does, has ended when a layer comes round again.
        if dispatcher in self._checked:
            self._end()

    @torch.compiler.disable
    def _after(self, outermost: bool) -> None:
        if len(self._checked) >= (1 if outermost else len(self._dispatchers)):
            self._end()

    def _end(self) -> None:
        self._checked.clear()
        self._checks = 0
        self._balancer.step()
