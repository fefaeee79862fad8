"""Work on an engine's slots while it is not serving: at attach, in a pause and at a regroup."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from eplb.core import TransferError
from eplb.worker._device import Device
from eplb.worker._engine import Engine
from eplb.worker.agree import Membership, Migration, check_target
from eplb.worker.move import Staging, copy_slots, differing_replicas
from eplb.worker.native import NativeEngine

log = logging.getLogger("eplb.worker")

REPLICA_RULES = ("refuse", "warn", "fill")


def widths_of(engine: Engine) -> list[int] | None:
    """Each layer's slots on a rank, if the engine takes empty ones."""
    if not engine.can_drain:
        return None
    return [len(next(iter(engine.weights(layer).values()))) for layer in range(len(engine.start_layout))]


@dataclass
class Slots:
    """Every rank calls these methods together, on its forward thread."""

    engine: Engine
    membership: Membership
    device: Device
    staging: Staging
    replicas: str  # what to do about replicas that differ
    doubt: str = ""  # why the next pass must not run
    stale: str = ""  # why the host store may hold other weights than the slots, so that nothing may move

    def __post_init__(self) -> None:
        layers, _, slots = np.shape(self.engine.start_layout)
        self.unknown = np.zeros((layers, slots), bool)  # this rank's slots that may not hold what the layout says

    def check_layout(self, layout: ArrayLike) -> np.ndarray:
        layers, slots = self.unknown.shape
        shape = layers, self.membership.size, slots
        return check_target(layout, self.engine.num_experts, shape, widths_of(self.engine)).copy()

    def new_migration(self, layout: np.ndarray, wake: Callable[[], None]) -> Migration:
        engine, rank = self.engine, self.membership.rank
        return Migration(layout, engine.num_experts, rank, self.staging, wake, widths_of(engine), self._reconnect)

    def _reconnect(self, layout: np.ndarray) -> None:
        with self.membership.jointly():
            self.staging.open(layout, self.membership, keep=True)

    def wait_for_device(self) -> None:
        """Host sync. Ranks that meet after it are between the same two passes, since a pass needs all of them."""
        if self.membership.size > 1 and (event := self.device.mark()) is not None:
            event.synchronize()

    def agree_on_dispatch(self) -> None:
        if isinstance(self.engine, NativeEngine):
            self.engine.agree_on_dispatch(self.membership)

    def write_tables(self, layout: np.ndarray) -> None:
        with torch.inference_mode():
            self.engine.restore()
            self.engine.install(self.engine.prepare(layout, range(len(layout))))

    def match_replicas(self, layout: np.ndarray) -> None:
        """Compare each replica with its expert's first holder."""
        copies = differing_replicas(self.engine, layout, self.membership, self.device)
        if not copies:
            return
        first = copies[0]
        found = (
            f"{len(copies)} replicas differ from their expert's first holder, such as expert "
            f"{layout[first.layer][first.target]} of layer {first.layer} on rank {first.target[0]}"
        )
        if self.replicas == "refuse":
            raise TransferError(
                f"{found}. Answers would depend on the replica. Load every slot, spare ones too, or pass "
                'replicas="fill" if the first holders are the loaded ones.'
            )
        if self.replicas == "fill":
            copy_slots(self.engine, copies, self.membership, self.device)
        if self.membership.rank == 0:
            filled = self.replicas == "fill"
            log.warning("%s. %s", found, "They were filled from it." if filled else "Answers depend on the replica.")

    def migrate(self, live: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Move to `target` by the live path, with this thread as the daemon thread. Returns the layout reached."""
        migration = self.new_migration(live, wake=lambda: None)
        migration.propose(0, target)
        while migration.pending_plan:
            self.membership.together(migration.advance)
            commit, readiness = migration.offer(0)
            if commit and migration.freeze(commit, readiness):
                migration.settle(readiness, 0)
        return migration.live.layout

    def rearrange(self, live: np.ndarray, wanted: np.ndarray) -> None:
        """As `migrate`, but each expert also ends in the very slot that `wanted` names."""
        reached = self.migrate(live, wanted)
        self.membership.together(lambda: self._reorder(reached, wanted))

    def _reorder(self, live: np.ndarray, wanted: np.ndarray) -> None:
        rank = self.membership.rank
        for layer in np.flatnonzero((live != wanted)[:, rank].any(1)).tolist():
            held, places = live[layer, rank].tolist(), enumerate(wanted[layer, rank].tolist())
            sources = {slot: held.index(expert) for slot, expert in places if expert not in (-1, held[slot])}
            with torch.inference_mode():
                for part in self.engine.weights(layer).values():
                    for slot, contents in [(slot, part[source].clone()) for slot, source in sources.items()]:
                        part[slot].copy_(contents)
        self.write_tables(wanted)
