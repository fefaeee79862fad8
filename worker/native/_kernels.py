"""Choosing the kernels for a call: Triton on a GPU, a compiled loop on the CPU, and plain torch for the rest."""

import logging
import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch.compiler import is_compiling

from eplb.core import InvalidArgumentError, check_choice
from eplb.worker.native import _torch_kernels
from eplb.worker.native._call import TableShape, Tally
from eplb.worker.native._pairing import level_table
from eplb.worker.native._routing import lane_table, prepared_lane_starts, prepared_ones

log = logging.getLogger("eplb.worker")

ID_TYPES = (torch.int32, torch.int64)
_modes_active = torch._C._len_torch_dispatch_stack  # noqa: SLF001  torch has no public name for it
_is_tracing = torch._C._is_tracing  # noqa: SLF001  torch.jit.is_tracing costs three times as much


def choose_kernels(device: torch.device, shape: TableShape | None = None) -> str:
    """ "triton", "cpu" or "torch". EPLB_KERNELS=torch rules out the first two, and =triton insists on the first."""
    wanted = os.environ.get("EPLB_KERNELS") or "auto"
    check_choice("EPLB_KERNELS", wanted, ("auto", "torch", "triton"))
    if wanted == "torch" or (wanted == "auto" and device.type != "cuda"):
        return "cpu" if wanted == "auto" and device.type == "cpu" else "torch"
    if not (fault := triton_fault(device, shape)):
        return "triton"
    if wanted == "triton":
        raise InvalidArgumentError(f"EPLB_KERNELS is triton, but {fault}. Unset it to use plain torch.")
    _warn_once(f"counting and routing use plain torch, with more launches, because {fault}")
    return "torch"


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@cache
def compiled(name: str) -> Any:
    """On first use, since Triton is optional and numba slow to load."""
    return import_module(f"eplb.worker.native._{name}")


@cache
def triton_fault(device: torch.device, shape: TableShape | None) -> str:
    """Why Triton cannot be used, or "". A kernel that does not compile, or miscomputes, must not reach serving."""
    if not find_spec("triton"):
        return "Triton is not installed"
    shape = shape or TableShape(5, 2, 3, 12, 0, 2, False, False)
    layout = np.arange(shape.ranks * shape.slots).reshape(shape.ranks, -1) % shape.experts
    mode = "a2a" if shape.lanes == 12 else "ag"
    parts = [lane_table(layout, shape.experts, shape.turn, mode).ravel()]
    parts += [level_table(layout, shape.experts, 2 * shape.wakes)] if shape.level else []
    table = torch.from_numpy(np.concatenate(parts))
    ids = torch.from_numpy(np.random.default_rng(0).zipf(1.3, (150, 4)) % (shape.experts + 2) - 1)
    host = torch.device("cpu")
    expected = torch.zeros(shape.experts + 2, dtype=torch.int32, device=host)
    found = expected.to(device, copy=True)
    buffers = prepared_lane_starts(shape.lanes, shape.experts, host), prepared_ones(host)
    slots = _torch_kernels.route(ids, table, shape, Tally(expected), None, False, torch.int64, *buffers)
    try:
        arguments = ids.to(device), table.to(device), shape, Tally(found), None, False, torch.int64
        right = torch.equal(in_triton("route", *arguments).cpu(), slots)
    except Exception as error:
        return f"Triton could not run them: {error!r:.300}"
    return "" if right and torch.equal(found[1:-1].cpu(), expected[1:-1]) else "Triton's results are wrong here"


def in_triton(name: str, ids: torch.Tensor, *arguments: Any) -> Any:
    launch = getattr(compiled("triton_kernels"), name)
    # Triton launches on the current device, whichever the tensors are on.
    if ids.is_cuda and ids.device.index != torch.cuda.current_device():
        with torch.cuda.device(ids.device):
            return launch(ids, *arguments)
    return launch(ids, *arguments)


def is_eager(ids: torch.Tensor) -> bool:
    """Whether a call may go around torch. A tracer would not see it then, and torch.compile fuses torch's own."""
    return not (is_compiling() or _modes_active() or _is_tracing()) and type(ids) is torch.Tensor


def suits_triton(ids: torch.Tensor) -> bool:
    return is_eager(ids) and ids.dtype in ID_TYPES and ids.numel() > 0 and ids.ndim > 0


def count(kernels: str, ids: torch.Tensor, tally: Tally, ones: torch.Tensor) -> None:
    if kernels == "cpu" and is_eager(ids) and compiled("cpu_kernel").count(ids, tally):
        return
    tally.check(ids)
    if kernels == "triton" and suits_triton(ids):
        in_triton("count", ids, tally)
    else:
        _torch_kernels.count(ids, tally, ones)
