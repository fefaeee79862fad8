"""NPU, CUDA and CPU behind one small interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch

from eplb.core import InvalidArgumentError, check_choice

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def resolve_device(name: str | torch.device) -> torch.device:
    """The device that `name` means, once it is known to exist."""
    kind = str(name).partition(":")[0]
    check_choice("device", kind, BACKENDS)
    if kind == "npu":
        try:
            import_module("torch_npu")  # registers the device type
        except ImportError as error:
            raise InvalidArgumentError(
                f"device npu needs torch_npu and CANN: {error}. Install eplb's `npu` extra on an Ascend machine."
            ) from error
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InvalidArgumentError(f"unknown device {str(name)!r}: {error}") from error
    if kind == "cpu":
        return torch.device("cpu")
    api = torch.get_device_module(device)
    if not api.is_available() or (device.index or 0) >= api.device_count():
        raise InvalidArgumentError(f"there is no device {name}: torch sees {api.device_count()} of type {kind}.")
    return device if device.index is not None else torch.device(kind, api.current_device())


def device_api(device: torch.device) -> Any:
    """`torch.cuda` or `torch.npu`; None on the CPU, whose streams and events are incomplete."""
    return None if device.type == "cpu" else torch.get_device_module(device)


class Device:
    """A device and the side stream on which the daemon thread works."""

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        self._api = device_api(device)
        self._side = self._api.Stream(device) if self._api else None

    @property
    def is_host(self) -> bool:
        return self._api is None

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        # An inference tensor could not be changed outside inference mode.
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=dtype, device=self.torch)

    def pinned(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):
            buffer = torch.zeros(shape, dtype=dtype, device="cpu")
            return buffer.pin_memory() if self._api else buffer

    def mark(self) -> Any:
        """An event after all that the calling thread has queued so far."""
        return self._api.current_stream(self.torch).record_event() if self._api else None

    @contextmanager
    def side(self, after: Any = None) -> Iterator[None]:
        """Queue the block's work on the side stream, behind the event `after`."""
        with torch.inference_mode():
            if not self._api:
                yield
                return
            # The current device is per thread.
            self._api.set_device(self.torch)
            if after is not None:
                self._side.wait_event(after)  # type: ignore[union-attr]
            with self._api.stream(self._side):
                yield

    def finish(self) -> None:
        """Host sync: wait for the side stream. Never called by `step()`."""
        if self._side is not None:
            self._side.synchronize()
