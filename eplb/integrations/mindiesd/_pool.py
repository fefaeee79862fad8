"""MindIE-SD's transfer pool, over eplb's runtime."""

import logging
import threading
from typing import Any

import numpy as np
import torch
from torch import nn

from eplb.core import InvalidArgumentError, check_choice
from eplb.integrations.mindiesd._modules import DynamicDispatcher
from eplb.integrations.mindiesd._steps import StepFinder
from eplb.wire import get_manager_client
from eplb.worker import attach, check_rank, job_and_tls, resolve_device
from eplb.worker.agree import Membership
from eplb.worker.native import LayerCounters, NativeEngine, moe_layers

log = logging.getLogger("eplb.worker")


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
