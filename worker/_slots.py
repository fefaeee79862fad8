"""Work on an engine's slots while it is not serving: at attach, and at the end of a pause."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike

from eplb.core import TransferError
from eplb.worker._device import Device
from eplb.worker._engine import Engine
from eplb.worker.agree import Membership, Migration, Vote, check_target
from eplb.worker.move import Staging, copy_slots, differing_replicas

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

    def check_layout(self, layout: ArrayLike) -> np.ndarray:
        layers, _, slots = np.shape(self.engine.start_layout)
        shape = layers, self.membership.size, slots
        return check_target(layout, self.engine.num_experts, shape, widths_of(self.engine)).copy()

    def new_migration(self, layout: np.ndarray, wake: Callable[[], None]) -> Migration:
        engine = self.engine
        return Migration(layout, engine.num_experts, self.membership.rank, self.staging, wake, widths_of(engine))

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

        def fail(reason: str) -> None:
            raise TransferError(reason)

        migration = self.new_migration(live, wake=lambda: None)
        vote = Vote(migration, self.membership.reduce_min, 1, fail)
        migration.propose(0, target)
        while migration.pending_plan:
            self.membership.together(migration.advance)
            vote.step()
        vote.cancel()
        return migration.live.layout
