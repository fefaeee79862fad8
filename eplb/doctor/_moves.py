"""Checks of moving experts."""

import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from eplb.cluster import group_options
from eplb.doctor._fixture import Fixture, NotRunError, Place, expect, numbered
from eplb.worker import BACKENDS, SOURCES

_DTYPES = (
    "float32",
    "float16",
    "bfloat16",
    "int32",
    "int8",
    "float8_e4m3fn",
    "float8_e5m2",
    "float4_e2m1fn_x2",
    "int4",
)
_ND, _FRACTAL_NZ = 2, 29
_LARGE = 2**21  # float32 values in an expert, so that its transfer takes long enough to meet the other work


def _random_bytes(place: Place) -> torch.Tensor:
    return torch.randint(256, (place.experts, 32, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def _move_and_compare(place: Place, weights: dict[str, Any], read: Callable[[torch.Tensor], torch.Tensor]) -> None:
    fixture, whole = Fixture(place, weights), _random_bytes(place)
    for source in SOURCES:
        with fixture.attach(source=source, checksum=True) as balancer:
            fixture.serve_until_moved(balancer, fixture.propose(balancer), lambda: None)
        for name, part in weights.items():
            found = torch.stack([read(slot).view(torch.uint8).cpu() for slot in part])
            expect(torch.equal(found, whole[fixture.held]), f"{name} arrived with other bytes from source {source!r}")


def moved_bytes(place: Place) -> str:
    own = _random_bytes(place)[place.layout[place.group.rank()]].to(place.device)
    names, weights = [name for name in _DTYPES if hasattr(torch, name)], dict[str, Any]()
    for name in names:
        dtype = getattr(torch, name)
        weights[f"stacked {name}"] = own.clone().view(dtype)
        weights[f"strided {name}"] = own.transpose(0, 1).contiguous().transpose(0, 1).view(dtype)
        weights[f"per-slot {name}"] = [slot.clone().view(dtype) for slot in own]
    _move_and_compare(place, weights, lambda slot: slot)
    return f"{', '.join(names)}; stacked, strided and per slot; from host and peer"


def fractal_nz(place: Place) -> str:
    if place.device.type != "npu":
        raise NotRunError("only Ascend has this format")
    torch_npu = import_module("torch_npu")
    own = _random_bytes(place)[place.layout[place.group.rank()]]
    # Off by default on A2 and A3, where vllm-ascend turns it on. torch_npu's config can only be written.
    before = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT")  # noqa: SLF001
    torch_npu.npu.config.allow_internal_format = True
    try:
        weights = {
            str(dtype): [torch_npu.npu_format_cast(slot.view(dtype).to(place.device), _FRACTAL_NZ) for slot in own]
            for dtype in (torch.float16, torch.bfloat16, torch.int8)
        }
        if any(int(torch_npu.get_npu_format(slots[0])) != _FRACTAL_NZ for slots in weights.values()):
            raise NotRunError("torch_npu does not cast to it on this chip, even with allow_internal_format")
        _move_and_compare(place, weights, lambda slot: torch_npu.npu_format_cast(slot, _ND))
    finally:
        torch_npu.npu.config.allow_internal_format = before != b"disable"
    return "float16, bfloat16 and int8, one tensor per slot"


def _move_beside(place: Place, work: Callable[[], object], ways: dict[str, dict[str, Any]]) -> str:
    fixture, figures = Fixture(place, numbered(place, _LARGE)), []
    weight = fixture.dispatcher.weights["weight"]
    for name, options in ways.items():
        # Each pass's reading stays on the device until the end, so that nothing here waits for the forward stream.
        seen: list[tuple[torch.Tensor, list[int]]] = []

        def forward(seen: list[tuple[torch.Tensor, list[int]]] = seen) -> None:
            work()
            seen.append((torch.stack([weight.amin(1), weight.amax(1)]), fixture.held.tolist()))

        with fixture.attach(**options) as balancer:
            began = time.perf_counter()
            steps = fixture.serve_until_moved(balancer, fixture.propose(balancer), forward)
            seconds, moved = time.perf_counter() - began, balancer.status()["bytes_moved"]
            forward()
        expect(all(found.tolist() == [held, held] for found, held in seen), f"a pass read wrong weights ({name})")
        figures.append(f"{name} {moved / 1e6:.0f} MB in {seconds * 1e3:.0f} ms and {steps} steps")
    return "; ".join(figures)


def beside_compute(place: Place) -> str:
    matrix = torch.ones((256 if place.device.type == "cpu" else 1024,) * 2, device=place.device)
    return _move_beside(place, lambda: matrix @ matrix, {source: {"source": source} for source in SOURCES})


def beside_collectives(place: Place) -> str:
    if not place.device_collectives or place.group.size() < 2:
        raise NotRunError("it needs a device for each of two or more ranks: start the doctor with torchrun")
    backend, sent = BACKENDS[place.device.type], torch.ones(place.group.size(), 2**14, device=place.device)
    transfers = dist.new_group(backend=backend, pg_options=group_options("migration", backend))
    ways: dict[str, dict[str, Any]] = {source: {"source": source} for source in SOURCES}
    ways["transfer_group"] = {"source": "peer", "transfer_group": transfers}
    return _move_beside(place, lambda: dist.all_to_all_single(torch.empty_like(sent), sent, group=place.group), ways)
