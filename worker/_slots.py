"""Work on an engine's slots while it is not serving: at attach, in a pause and at a regroup."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike

from eplb.core import TransferError, check_fit, replica_counts

from ._device import Device
from ._engine import Engine
from ._health import Health
from ._membership import Membership
from ._migration import Migration, check_target
from ._options import AttachOptions
from ._staging import Staging

log = logging.getLogger("eplb.worker")


class SlotCopy(NamedTuple):
    layer: int
    source: tuple[int, int]  # (rank, slot)
    target: tuple[int, int]


def _first_holder(held: np.ndarray, expert: int) -> tuple[int, int]:
    return divmod(int(np.argmax(held == expert)), held.shape[1])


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


def widths_of(engine: Engine) -> list[int] | None:
    """Each layer's slots on a rank, if the engine takes empty ones."""
    if not engine.can_drain:
        return None
    return [len(next(iter(engine.weights(layer).values()))) for layer in range(len(engine.start_layout))]


def _differs(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.shape != after.shape or not before.numel():
        return before.shape != after.shape
    # Another batch on another rank may round differently; a wrong weight or scale is far above this.
    allowed = max(1e-4, 4 * torch.finfo(before.dtype).eps) if before.is_floating_point() else 0
    before, after = before.double().nan_to_num(), after.double().nan_to_num()
    return bool((before - after).abs().max() > allowed * before.abs().max())


class Slots:
    """Every rank calls these methods together, on its forward thread."""

    def __init__(
        self, engine: Engine, membership: Membership, device: Device, staging: Staging, options: AttachOptions
    ) -> None:
        self.engine, self.membership, self.device = engine, membership, device
        self.staging, self.options = staging, options
        layers, _, slots = np.shape(engine.start_layout)
        self.health = Health(membership.rank, (layers, slots))

    def check_same(self, **more: Any) -> None:
        """Raise unless the ranks agree in all that they must, and in `more`."""
        engine, formats = self.engine, self.staging.formats
        names = "interval", "vote_every", "groups", "job", "source", "checksum", "replicas"
        self.membership.check_same(
            {
                **{name: getattr(self.options, name) for name in names},
                "mode": engine.mode,
                "can_drain": bool(engine.can_drain),
                "whether the engine counts its passes": engine.passes() is not None,
                "the number of MoE layers": len(formats),
                "the number of experts": int(engine.num_experts),
                **{f"the tensors of layer {layer}": form.description for layer, form in enumerate(formats)},
                "the experts that fit the staging pool": self.staging.capacity,
                **more,
            }
        )

    def check_layout(self, layout: ArrayLike) -> np.ndarray:
        layers, slots = self.health.unknown_slots.shape
        shape = layers, self.membership.size, slots
        return check_target(layout, self.engine.num_experts, shape, widths_of(self.engine)).copy()

    def new_migration(self, layout: np.ndarray, wake: Callable[[], None], health: Health) -> Migration:
        engine, rank, widths = self.engine, self.membership.rank, widths_of(self.engine)
        return Migration(layout, engine.num_experts, rank, self.staging, wake, widths, self._reconnect, health)

    def _reconnect(self, layout: np.ndarray) -> None:
        with self.membership.jointly():
            self.staging.open(layout, self.membership, keep=True)

    def wait_for_device(self) -> None:
        """Host sync. Ranks that meet after it are between the same two passes, since a pass needs all of them."""
        if self.membership.size > 1 and (event := self.device.mark()) is not None:
            event.synchronize()

    def write_tables(self, layout: np.ndarray) -> None:
        with torch.inference_mode():
            self.engine.restore()
            self.engine.install(self.engine.prepare(layout, range(len(layout))))

    def _download(self, layer: int, slot: int) -> torch.Tensor:
        form = self.staging.formats[layer]
        row = torch.zeros(form.size, dtype=torch.uint8, device="cpu")
        with self.device.side(after=self.device.mark()):
            form.pack(self.engine.weights(layer), slot, row)
        self.device.finish()
        return row

    def send_row(self, layer: int, sender: int, target: tuple[int, int], row: torch.Tensor | None) -> None:
        """Put the sender's `row` into the slot `target`.

        All ranks make their calls in one order, so these blocking transfers cannot wait on each other in a circle.
        """
        (receiver, slot), form, rank = target, self.staging.formats[layer], self.membership.rank
        if rank == sender != receiver:
            self.membership.gloo.send([row], receiver, 0).wait()
        if rank == receiver:
            if row is None:
                row = torch.empty(form.size, dtype=torch.uint8, device="cpu")
                self.membership.gloo.recv([row], sender, 0).wait()
            with torch.inference_mode():
                form.unpack(self.engine.weights(layer), slot, row)

    def copy(self, copies: Sequence[SlotCopy]) -> None:
        for layer, (sender, slot), target in copies:
            self.send_row(
                layer, sender, target, self._download(layer, slot) if self.membership.rank == sender else None
            )

    def _differing_replicas(self, layout: np.ndarray) -> list[SlotCopy]:
        """The copies that would make every replica equal to its expert's first holder. The same on all ranks."""
        replicas = replica_counts(layout, self.engine.num_experts)
        shared = (replicas[np.arange(len(layout))[:, None, None], layout] > 1) & (layout >= 0)

        def own_checksums() -> list[list[int]]:
            sums = np.zeros_like(layout[:, 0])
            for layer, form in enumerate(self.staging.formats):
                form.check(self.engine.weights(layer))
                for slot in np.flatnonzero(shared[layer, self.membership.rank]).tolist():
                    sums[layer, slot] = form.checksum(self._download(layer, slot), 0)
            return list(sums.tolist())

        checksums = np.stack(self.membership.gather(self.membership.together(own_checksums)), axis=1)
        copies = []
        for layer, rank, slot in np.argwhere(shared).tolist():
            source = _first_holder(layout[layer], layout[layer, rank, slot])
            if checksums[layer][source] != checksums[layer, rank, slot]:
                copies.append(SlotCopy(layer, source, (rank, slot)))
        return copies

    def match_replicas(self, layout: np.ndarray) -> None:
        """Compare each replica with its expert's first holder."""
        if not (copies := self._differing_replicas(layout)):
            return
        first, rule = copies[0], self.options.replicas
        found = (
            f"{len(copies)} replicas differ from their expert's first holder, such as expert "
            f"{layout[first.layer][first.target]} of layer {first.layer} on rank {first.target[0]}"
        )
        if rule == "refuse":
            raise TransferError(
                f"{found}. Answers would depend on the replica. Load every slot, spare ones too, or pass "
                'replicas="fill" if the first holders are the loaded ones.'
            )
        if rule == "fill":
            self.copy(copies)
        if self.membership.rank == 0:
            log.warning("%s. %s", found, "They were filled from it." if rule == "fill" else "Answers depend on it.")

    def make_movable(self, layout: np.ndarray) -> np.ndarray:
        """Bring newly loaded slots into a state from which they can be moved. Returns their layout."""
        self.engine.agree_on_dispatch(self.membership)
        self.match_replicas(layout)
        layout, copies = without_twins(layout, self.engine.num_experts)
        if copies:
            log.info("%d slots repeated an expert of their own rank, and were given another", len(copies))
            self.copy(copies)
            self.write_tables(layout)
        self.staging.open(layout, self.membership)
        return layout

    def migrate(self, live: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Move to `target` by the live path, with this thread as the daemon thread. Returns the layout reached."""
        migration = self.new_migration(live, lambda: None, Health())
        migration.propose(0, target)
        while migration.pending_plan:
            self.membership.together(migration.advance)
            commit, readiness = migration.offer(0)
            if commit and migration.freeze(commit, readiness):
                migration.settle(readiness, 0)
        return migration.live.layout

    def reorder(self, live: np.ndarray, wanted: np.ndarray) -> None:
        """Put each of this rank's experts into the very slots that `wanted` names."""
        rank = self.membership.rank
        for layer in np.flatnonzero((live != wanted)[:, rank].any(1)).tolist():
            held, places = live[layer, rank].tolist(), enumerate(wanted[layer, rank].tolist())
            sources = {slot: held.index(expert) for slot, expert in places if expert not in (-1, held[slot])}
            with torch.inference_mode():
                for part in self.engine.weights(layer).values():
                    for slot, contents in [(slot, part[source].clone()) for slot, source in sources.items()]:
                        part[slot].copy_(contents)

    def self_test(self, start: np.ndarray, probe: Callable[[], object]) -> None:
        """Hand each rank's experts to the next rank and back, to find state that stays behind."""
        together, outputs = self.membership.together, torch.no_grad()(lambda: self.engine.self_test_outputs(probe))
        before = together(outputs)
        shifted = self.migrate(start, np.roll(start, 1, axis=1))
        after = together(outputs)
        reached = self.migrate(shifted, start)
        together(lambda: self.reorder(reached, start))
        self.write_tables(start)
        # In the order of the calls, since every layer after a wrong one differs too.
        wrong = np.any(self.membership.gather([_differs(old, after[name]) for name, old in before.items()]), axis=0)
        if wrong.any():
            raise TransferError(
                f"self-test: {list(before)[int(wrong.argmax())]} gave another output after its experts moved. Some "
                "state of an expert, such as a scale, stayed behind. Give eplb every tensor that belongs to an expert."
            )
