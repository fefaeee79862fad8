"""The options of `attach` that a balancer keeps, and that a rank which joins later must share."""

import logging
import queue
from dataclasses import dataclass, field
from typing import Any

from eplb.wire import check_job_name, parse_address, resolve_key
from eplb.worker._daemon import RECONNECTED
from eplb.worker._link import Link
from eplb.worker._slots import Slots
from eplb.worker.record import Identity

log = logging.getLogger("eplb.worker")


@dataclass(frozen=True)
class AttachOptions:
    scheduler: str | None
    auth_key: str | bytes | None = field(repr=False)
    job: str
    tls_ca: str | None
    interval: int
    vote_every: int
    source: str
    checksum: bool
    nodes: int
    groups: int

    def shared(self, slots: Slots) -> dict[str, Any]:
        """What must be the same on all ranks, by the name that an error uses for it."""
        engine, staging = slots.engine, slots.staging
        return {
            **{name: getattr(self, name) for name in ("interval", "vote_every", "groups", "job", "source", "checksum")},
            "replicas": slots.replicas,
            "mode": engine.mode,
            "can_drain": bool(engine.can_drain),
            "whether the engine counts its passes": engine.passes() is not None,
            "the number of MoE layers": len(staging.formats),
            "the number of experts": int(engine.num_experts),
            **{f"the tensors of layer {i}": form.description for i, form in enumerate(staging.formats)},
            "the experts that fit the staging pool": staging.capacity,
        }

    def check_link(self) -> None:
        """Refuse what is plainly wrong before the weights are copied, which can take minutes."""
        if self.scheduler:
            parse_address(self.scheduler)
            resolve_key(self.auth_key)
            check_job_name(self.job)

    def connect(self, identity: Identity, ranks: int, inbox: "queue.SimpleQueue[object]") -> Link | None:
        if not self.scheduler:
            log.warning("no scheduler was given and EPLB_SCHEDULER is not set, so no plan will come")
            return None
        return Link(
            self.scheduler,
            resolve_key(self.auth_key),
            rank=identity.rank,
            ranks=ranks,
            deliver=inbox.put,
            job=self.job,
            tls_ca=self.tls_ca,
            instance=identity.instance,
            epoch=identity.epoch,
            reconnected=lambda: inbox.put(RECONNECTED),
        )
