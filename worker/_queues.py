"""The second door to the runtime: a thread and its queues, under MindIE-SD's names."""

import threading
from typing import Any

import torch
from torch import nn

from eplb.core import InvalidArgumentError
from eplb.worker._attach import attach
from eplb.worker._balancer import Balancer
from eplb.worker._daemon import means_stop
from eplb.worker._device import resolve_device
from eplb.worker.agree import rank_and_size
from eplb.worker.native import parse_module


def _check_device(module: nn.Module, device: str | torch.device | int) -> None:
    for dispatcher in parse_module(module)[0][:1]:
        actual = dispatcher.state.table.device
        if resolve_device(f"{actual.type}:{device}" if isinstance(device, int) else device) != actual:
            raise InvalidArgumentError(f"device is {device}, but the experts are on {actual}.")


def check_rank(rank_in_group: int, group: Any) -> None:
    rank, _ = rank_and_size(group)
    if rank_in_group != rank:
        raise InvalidArgumentError(
            f"rank_in_group is {rank_in_group}, but this is rank {rank}. "
            "If the expert-parallel ranks are a subset of the world, pass their `group`."
        )


def construct_expert_info_transfer_pool(
    *,
    module: nn.Module,
    rank_in_group: int,
    device: str | torch.device | int,
    ip: str,
    port: int,
    auth_key: str | bytes | None,
    **options: Any,
) -> tuple[threading.Thread, Any]:
    """Attach with `attach`'s `options`, and end a step after each call of `module`.

    Returns the daemon thread and its instruction queue, on which None or "exit" stops it.
    """
    check_rank(rank_in_group, options.get("group"))
    _check_device(module, device)
    balancer = attach(module, f"{ip}:{port}", auth_key=auth_key, **options)
    module.register_forward_hook(torch.compiler.disable(lambda *_: balancer.step()))
    return balancer.thread, balancer.inbox


def expert_info_transfer_pool(
    module: nn.Module, instruction_queue: Any, upload_queue: Any, device: str | torch.device | int
) -> None:
    """A thread's body: serve an attached `module` from these queues, until None or "exit" comes."""
    _check_device(module, device)
    dispatchers, _ = parse_module(module)
    lifecycle = dispatchers[0].state.lifecycle if dispatchers else None
    balancer = lifecycle and lifecycle.holder()
    if not isinstance(balancer, Balancer) or balancer.lifecycle.closed:
        # Attaching here, beside a running forward pass, would start the ranks' step counts at different passes.
        raise InvalidArgumentError("the module is not attached. Call attach(module) first, and step() what it returns.")
    balancer.daemon.upload_queue = upload_queue
    try:
        while not means_stop(instruction := instruction_queue.get()):
            balancer.inbox.put(instruction)
    finally:
        balancer.close()
