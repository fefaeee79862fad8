"""Comparing and copying slots between ranks, through host memory, while the engine is not serving."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from eplb.core import check_fit, replica_counts
from eplb.worker._device import Device
from eplb.worker._engine import Engine
from eplb.worker.agree import Membership
from eplb.worker.move._rows import RowFormat


class SlotCopy(NamedTuple):
    layer: int
    source: tuple[int, int]  # (rank, slot)
    target: tuple[int, int]


def _first_holder(held: np.ndarray, expert: int) -> tuple[int, int]:
    return divmod(int(np.argmax(held == expert)), held.shape[1])


def _download(engine: Engine, layer: int, slot: int, device: Device) -> torch.Tensor:
    weights = engine.weights(layer)
    form = RowFormat(weights)
    row = torch.zeros(form.size, dtype=torch.uint8, device="cpu")
    with device.side(after=device.mark()):
        form.pack(weights, slot, row)
    device.finish()
    return row


def differing_replicas(engine: Engine, layout: np.ndarray, membership: Membership, device: Device) -> list[SlotCopy]:
    """The copies that would make every replica equal to its expert's first holder. The same on all ranks."""
    replicas = replica_counts(layout, engine.num_experts)
    shared = replicas[np.arange(len(layout))[:, None, None], layout] > 1
    shared &= layout >= 0

    def own_checksums() -> list[list[int]]:
        sums = np.zeros_like(layout[:, 0])
        for layer, slot in np.argwhere(shared[:, membership.rank]).tolist():
            sums[layer, slot] = RowFormat(engine.weights(layer)).checksum(_download(engine, layer, slot, device), 0)
        return list(sums.tolist())

    checksums = np.stack(membership.gather(membership.together(own_checksums)), axis=1)
    copies = []
    for layer, rank, slot in np.argwhere(shared).tolist():
        source = _first_holder(layout[layer], layout[layer, rank, slot])
        if checksums[layer][source] != checksums[layer, rank, slot]:
            copies.append(SlotCopy(layer, source, (rank, slot)))
    return copies


def without_twins(layout: np.ndarray, experts: int) -> tuple[np.ndarray, list[SlotCopy]]:
    """A layout in which no rank holds an expert twice, as other planners' do, and the copies that lead to it."""
    check_fit(experts, *layout.shape[1:])
    mended, copies = layout.copy(), []
    ordered = np.sort(layout)
    for layer, rank in np.argwhere(
        ((ordered[..., 1:] == ordered[..., :-1]) & (ordered[..., 1:] >= 0)).any(-1)
    ).tolist():
        held = layout[layer, rank]
        twins = np.setdiff1d(np.flatnonzero(held >= 0), np.unique(held, return_index=True)[1])
        for slot, expert in zip(twins.tolist(), np.setdiff1d(np.arange(experts), held).tolist(), strict=False):
            mended[layer, rank, slot] = expert
            copies.append(SlotCopy(layer, _first_holder(layout[layer], expert), (rank, slot)))
    return mended, copies


def copy_slots(engine: Engine, copies: Sequence[SlotCopy], membership: Membership, device: Device) -> None:
    # One order on all ranks, so these blocking calls cannot wait on each other in a circle.
    for layer, (sender, source), (receiver, target) in copies:
        if membership.rank == sender:
            row = _download(engine, layer, source, device)
            if receiver != sender:
                membership.gloo.send([row], receiver, 0).wait()
        if membership.rank == receiver:
            weights = engine.weights(layer)
            form = RowFormat(weights)
            if receiver != sender:
                row = torch.empty(form.size, dtype=torch.uint8, device="cpu")
                membership.gloo.recv([row], sender, 0).wait()
            with torch.inference_mode():
                form.unpack(weights, target, row)
