"""MindIE-SD's thread body with its own messages, for unit tests that have plain queues and no scheduler."""

import logging
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn

from eplb import worker
from eplb.core import InvalidArgumentError
from eplb.wire import TaskPayload, TaskType
from eplb.worker.native import LayerSlots

log = logging.getLogger("eplb.worker")

_UPDATE_KEYS = ("device_indices", "local_expert_indices", "local_expert_list", "expert_trans_tensor")


class ProfileTaskTransfer:
    """Asks for one layer's report at every `lb_interval`-th call."""

    def __init__(self, task_queue: Any, moe_layer_idx: int, lb_interval: int = 1) -> None:
        self.task_queue, self.moe_layer_idx, self.lb_interval = task_queue, moe_layer_idx, lb_interval
        self._calls = 0

    def profile_emit_task(self) -> None:
        self._calls += 1
        if self._calls >= self.lb_interval:
            self._calls = 0
            self.task_queue.put(TaskPayload(TaskType.PROFILE, moe_layer_idx=self.moe_layer_idx))


def expert_info_transfer_pool(
    module: Any, instruction_queue: Any, upload_queue: Any, device: str | torch.device | int
) -> None:
    """Serve the layers of `module` from these queues, until None or "exit" comes.

    A module that is in a pool or attached is served by `eplb.worker.expert_info_transfer_pool`, with eplb's messages.
    """
    dispatchers, collectors = worker.parse_module(module)
    if any(isinstance(getattr(dispatcher, "state", None), LayerSlots) for dispatcher in dispatchers):
        return worker.expert_info_transfer_pool(module, instruction_queue, upload_queue, device)
    for layer, collector in enumerate(collectors):
        transfer = ProfileTaskTransfer(instruction_queue, layer, getattr(collector, "lb_interval", 1))
        collector.task_transfer = transfer  # type: ignore[attr-defined]
    while (task := instruction_queue.get()) is not None and not (isinstance(task, str) and task == "exit"):
        if not isinstance(task, TaskPayload):
            log.warning("an instruction was skipped: it is a %s, and not a TaskPayload", type(task).__name__)
        elif not isinstance(task.task_type, TaskType):
            raise InvalidArgumentError(f"Unknown task type: {task.task_type!r}. Use PROFILE or UPDATE_LAYOUT.")
        elif (index := task.moe_layer_idx) is not None and index not in range(len(dispatchers)):
            log.warning("an instruction was skipped: it is for layer %r, of %d MoE layers", index, len(dispatchers))
        elif task.task_type is TaskType.PROFILE:
            for layer in range(len(dispatchers)) if index is None else [index]:
                upload_queue.put(_report(layer, dispatchers[layer], collectors[layer]))
        elif index is None or not task.data.keys() >= set(_UPDATE_KEYS):
            raise InvalidArgumentError(f"UPDATE_LAYOUT needs a moe_layer_idx, and data with {', '.join(_UPDATE_KEYS)}.")
        else:
            _stage(index, dispatchers[index], task.data)
    return None


def _need(owner: Any, name: str, what: str) -> Any:
    if not hasattr(owner, name):
        raise InvalidArgumentError(f"{what} has no {name}, which MindIE-SD's thread uses. Give the stand-in one.")
    return getattr(owner, name)


def _report(layer: int, dispatcher: Any, collector: Any) -> dict[str, Any]:
    load = _need(collector, "get_expert_load", f"the collector of layer {layer}")()
    with getattr(dispatcher, "update_lock", nullcontext()):
        held = _need(dispatcher, "local_expert_list", f"the dispatcher of layer {layer}")
    # A copy, since a collector may use its tensor again.
    load = np.array(load.numpy() if hasattr(load, "numpy") else load)
    return {"moe_layer_idx": layer, "load": load, "local_expert_list": held}


def _stage(layer: int, dispatcher: Any, data: dict[str, Any]) -> None:
    what, held, device = f"the dispatcher of layer {layer}", data["local_expert_list"], torch.device("cpu")
    if isinstance(staged := getattr(dispatcher, "update_valid_tensor", None), torch.Tensor):
        if staged.any():
            log.warning("an update of layer %d was dropped: the layer has not yet taken the one before", layer)
            return
        device = staged.device
    weights = {}
    for name in ("weight1", "weight2"):
        experts = _need(dispatcher, f"{name}_list_cpu", what)
        try:
            chosen = [experts[expert].to(device) for expert in held]
        except IndexError:
            raise InvalidArgumentError(f"local_expert_list is {held}, but {what} has {len(experts)} experts.") from None
        weights[name] = nn.ParameterList(
            nn.Parameter(each, False) if torch.is_tensor(each) else each for each in chosen
        )
    _need(dispatcher, "copy_module_weight_and_map", what)(
        **weights,
        device_indices_map=torch.as_tensor(data["device_indices"], device=device),
        local_expert_indices_map=torch.as_tensor(data["local_expert_indices"], device=device),
        local_expert_list=held,
        expert_trans_tensor=data["expert_trans_tensor"],
        layer_idx=layer,
    )
