"""Counting the launches that a call costs a device."""

from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode


class _OperationCounter(TorchDispatchMode):
    seen = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        is_alias = operation.is_view and not operation._schema.name.endswith("::to")  # noqa: SLF001
        unchanged = args and result is args[0] and not operation._schema.is_mutable  # noqa: SLF001
        self.seen += not (is_alias or unchanged or "empty" in operation.name())
        return result


def count_launches(action: Callable[[], object], device: torch.device) -> int:
    """On CUDA, the kernels that the profiler sees. Elsewhere, the operations of the plain torch path, as on an NPU."""
    action()
    if device.type != "cuda":
        with _OperationCounter() as counter:
            action()
        return counter.seen
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        action()
        torch.cuda.synchronize(device)
    return sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events())
