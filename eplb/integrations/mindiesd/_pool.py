"""MindIE-SD's transfer pool over eplb's runtime, stepped from inside the model."""

import logging
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import nn

from eplb.core import InvalidArgumentError, check_choice
from eplb.integrations.mindiesd._modules import DynamicDispatcher
from eplb.wire import get_manager_client
from eplb.worker import Balancer, Membership, attach, check_rank, job_and_tls, resolve_device
from eplb.worker.native import LayerCounters, NativeEngine, moe_layers

log = logging.getLogger("eplb.worker")

_CHECKS_WITHOUT_A_STEP = 100


class StepFinder:
    """Finds where a step ends in a model that never says so.

    Experts switch only outside the layers' `forward`, so the maps and the weights agree wherever a layer reads them.
    The methods are kept out of compiled graphs: their state differs at every layer, and each value would recompile.
    """

    def __init__(self, balancer: Balancer, module: nn.Module, layers: list[Any]) -> None:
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


class MindieEngine(NativeEngine):
    """The native engine, and the maps and the flag that MindIE-SD's models read."""

    can_drain = False  # the models get a list of this rank's experts, which has no word for an empty slot

    def __init__(self, model: nn.Module, rank: int, ranks: int) -> None:
        super().__init__(model, rank, ranks)
        self._dispatchers: list[DynamicDispatcher] = [layer.dispatcher for layer in moe_layers(model).values()]

    def install(self, tables: dict[int, np.ndarray]) -> None:
        changed = [layer for layer, new in tables.items() if (new != self._dispatchers[layer].state.layout).any()]
        super().install(tables)
        for layer in changed:
            self._dispatchers[layer].publish()


def _scheduler_settings(address: str, auth_key: str | bytes | None, options: dict[str, Any]) -> dict[str, Any]:
    job, tls_ca = job_and_tls(options.get("job"), options.get("tls_ca"))
    try:
        return get_manager_client(address, auth_key, job=job, tls_ca=tls_ca).settings()
    except ConnectionError:
        return {}


def construct_expert_info_transfer_pool(
    *,
    module: nn.Module,
    rank_in_group: int,
    device: str | torch.device | int,
    ip: str,
    port: int,
    auth_key: str | bytes | None = None,
    redundant: int | None = None,
    mode: str | None = None,
    collects_slots: bool = False,
    **options: Any,
) -> tuple[threading.Thread, Any]:
    """Start balancing. Returns the daemon thread and its instruction queue, on which None or "exit" stops it.

    `redundant` and `mode` default to the scheduler's flags. Pass `collects_slots` if the ids that the model collects
    were chosen from `scores @ get_expert_trans_tensor()`. `options` go to `eplb.worker.attach`.
    """
    address, layers = f"{ip}:{port}", list(moe_layers(module).values())
    group = Membership(options.get("group"), options.get("timeout", 120))
    # The scheduler may come up between two ranks' questions, so all take the first answer.
    answers = group.gather(group.together(lambda: _scheduler_settings(address, auth_key, options)))
    settings: dict[str, Any] = next(filter(None, answers), {})
    if not settings and None in (mode, redundant):
        # Every rank using the same replica is right in either mode, so that is the safe guess.
        log.warning(
            "the scheduler at %s is not up, so its --redundant and --mode are unknown. Until a restart this rank uses "
            "what was passed to construct_expert_info_transfer_pool, or else no spare slots and AG.",
            address,
        )
    mode = (mode or ((settings["mode"] or "A2A") if settings else "AG")).upper()
    spare_slots = (settings.get("redundant") or 0) if redundant is None else redundant

    def make_engine() -> MindieEngine:
        check_choice("mode", mode, ("A2A", "AG", "EX"))
        check_rank(rank_in_group, options.get("group"))
        target = resolve_device(f"npu:{device}" if isinstance(device, int) else device)
        for layer in layers:
            if not isinstance(layer.dispatcher, DynamicDispatcher):
                raise InvalidArgumentError("each layer needs this module's DynamicDispatcher.")
            layer.dispatcher.fill_slots(target, spare_slots, "a2a" if mode == "A2A" else "ag")
            layer.expert_load_collector.state = LayerCounters(layer.dispatcher.num_experts, target)
            layer.expert_load_collector.task_transfer = None
        return MindieEngine(module, group.rank, group.size)

    engine = group.together(make_engine)
    options.setdefault("interval", max(layer.expert_load_collector.lb_interval for layer in layers))
    balancer = attach(engine, address, auth_key=auth_key, **options)
    steps = StepFinder(balancer, module, layers)
    for layer in layers:
        layer.dispatcher.join_pool(steps.check)
        if collects_slots:
            layer.expert_load_collector.experts_of = layer.dispatcher.experts_of
    return balancer.thread, balancer.inbox
