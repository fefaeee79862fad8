"""A copy of every expert on each host, to survive a lost rank.

It is never taken on trust. Each rank remembers the experts' digests as of the last fill, and a row is used only if
both it and the live slots still have them.
"""

import logging
import time
from collections.abc import Sequence

import numpy as np
import torch

from ._device import Device
from ._engine import Engine, Weights
from ._membership import Membership
from ._memory import NoRoomError, SharedBytes, find_hosts, lack_of_room
from ._rows import RowFormat, digest_of

log = logging.getLogger("eplb.worker")

_PROGRESS_SECONDS = 5.0


def slot_digests(engine: Engine, form: RowFormat, layer: int, held: np.ndarray) -> np.ndarray:
    """Of each slot of `layer` that holds an expert by `held`, and -1 for the others. Host sync."""
    weights, slots, digests = engine.weights(layer), np.flatnonzero(held >= 0).tolist(), np.full(len(held), -1)
    if form.fits(weights):
        digests[slots] = [digest_of(parts) for parts in form.fingerprints(weights, slots)]
    return digests


def gather_digests(engine: Engine, formats: Sequence[RowFormat], layout: np.ndarray, group: Membership) -> np.ndarray:
    """`slot_digests` of all ranks, in the shape of `layout`."""

    def own() -> list[list[int]]:
        held = layout[:, group.rank]
        return [slot_digests(engine, form, layer, held[layer]).tolist() for layer, form in enumerate(formats)]

    return np.stack(group.gather(group.together(own)), axis=1)


def by_expert(layout: np.ndarray, digests: np.ndarray, experts: int) -> np.ndarray:
    """`[layers, experts]` from the digests of the slots of `layout`, with -1 for an expert that it lacks."""
    found, places = np.full((len(layout), experts), -1), np.nonzero(layout >= 0)
    found[places[0], layout[places]] = digests[places]
    return found


class HostStore:
    """Filled from the ranks' slots, so it holds the weights as they are served, repacked or not."""

    def __init__(
        self,
        formats: Sequence[RowFormat],
        experts: int,
        group: Membership,
        kept: "HostStore | None" = None,
        share: float = 1.0,
    ) -> None:
        """All ranks make it together. A host that has `kept` a store goes on with that, so a join loses nothing."""
        self._formats, self._group, self._hosts = formats, group, find_hosts(group)
        sizes, host = [experts * form.size for form in formats], self._hosts[group.rank]
        self.size = sum(sizes)
        brought = group.gather(kept is not None)
        is_new = not any(has for has, other in zip(brought, self._hosts, strict=True) if other == host)
        lack = lack_of_room(is_new * -(-self.size // self._hosts.count(host)), group, share)
        if lack := max(group.gather(lack)):
            raise NoRoomError(f"a host copy of the experts {lack}")
        tags = 8 * len(formats) * experts
        self.memory: SharedBytes = SharedBytes(
            b"eplb-store", self.size + tags, group, self._hosts, kept.memory if kept else None
        )
        *parts, end = self.memory.data.split([*sizes, tags])
        self.rows = [part.view(experts, -1) for part in parts]  # for each layer, `[experts, bytes]`
        # The digest of what each row has, or 0. Shared, since ranks that were apart may have filled the same memory.
        self._tags = end.numpy().view(np.int64).reshape(len(formats), experts)
        self.fills: int = kept.fills if kept else 0  # numbers the digests
        self.digests: np.ndarray = kept.digests if kept else np.full(self._tags.shape, -1)

    def has(self, experts: np.ndarray) -> bool:
        """Whether the rows that `experts` `[layers, experts]` marks are whole, and those of this rank's last fill."""
        return bool((self._tags == self.digests)[experts].all())

    def matches(self, layout: np.ndarray, digests: np.ndarray) -> bool:
        """Whether the slots that `layout` fills still hold what was stored. `digests` has its shape."""
        stored = np.take_along_axis(self.digests, layout.reshape(len(layout), -1), 1).reshape(layout.shape)
        return bool(((stored == digests) & (digests >= 0))[layout >= 0].all())

    def fill(self, engine: Engine, layout: np.ndarray, device: Device) -> None:
        """Copy in every expert that has changed. All ranks call it together."""
        group, experts = self._group, self._tags.shape[1]
        live = by_expert(layout, gather_digests(engine, self._formats, layout, group), experts)
        self.digests = np.where(live == self.digests, live, -1)  # until the fill is whole
        changed = None
        if group.rank == self._hosts[group.rank]:
            changed = self._tags != live
            self._tags[changed] = 0
        told = group.gather(None if changed is None else np.packbits(changed).tobytes())
        wanted = {
            host: np.unpackbits(np.frombuffer(told[host], np.uint8), count=live.size).reshape(live.shape)
            for host in sorted(set(self._hosts))
        }
        began = logged = time.monotonic()
        for layer in np.flatnonzero(np.any(list(wanted.values()), axis=(0, 2))).tolist():
            self._fill_layer(engine, layer, layout[layer], {host: each[layer] for host, each in wanted.items()}, device)
            if not group.rank and (now := time.monotonic()) > logged + _PROGRESS_SECONDS:
                logged = now
                log.info("filling the host copy: layer %d of %d, after %.0f s", layer + 1, len(live), now - began)
        group.gather(None)
        self._tags[:], self.digests, self.fills = np.maximum(live, 0), live, self.fills + 1

    def _fill_layer(
        self, engine: Engine, layer: int, layout: np.ndarray, wanted: dict[int, np.ndarray], device: Device
    ) -> None:
        rank, hosts, rows = self._group.rank, self._hosts, self.rows[layer]
        # For each expert, the rank that writes it on each host that holds it.
        writers: list[dict[int, int]] = [{} for _ in rows]
        for holder, slot in np.argwhere(layout >= 0).tolist():
            writers[layout[holder, slot]].setdefault(hosts[holder], holder)

        def write_own() -> None:
            weights = engine.weights(layer)
            with device.side(after=device.mark()):
                for slot, expert in enumerate(layout[rank].tolist()):
                    if expert >= 0 and wanted[hosts[rank]][expert] and writers[expert][hosts[rank]] == rank:
                        self._formats[layer].pack(weights, slot, rows[expert])
            device.finish()

        self._group.together(write_own)
        # All at once, and to each of a host's ranks in turn, which also spreads the memory over its NUMA nodes.
        transfers = []
        for host, experts in wanted.items():
            members = [member for member, other in enumerate(hosts) if other == host]
            for turn, expert in enumerate(
                each for each in np.flatnonzero(experts).tolist() if host not in writers[each]
            ):
                senders = list(writers[expert].values())
                sender, receiver = senders[host % len(senders)], members[(turn + layer) % len(members)]
                if rank == sender:
                    transfers.append(self._group.gloo.send([rows[expert]], receiver, 0))
                elif rank == receiver:
                    transfers.append(self._group.gloo.recv([rows[expert]], sender, 0))
        self._group.wait_for(transfers)

    def is_intact(self, weights: Weights, layer: int, expert: int, row: torch.Tensor) -> bool:
        """Whether `row`, a copy of the expert's on the device, is what was stored."""
        found = self._formats[layer].row_fingerprints(weights, row)
        return bool(digest_of(found) == self.digests[layer, expert])
