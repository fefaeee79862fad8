"""Going on with another group: survivors keep their experts, and the missing ones are brought in."""

import logging
import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from eplb.core import InvalidArgumentError, LayoutError, replica_counts

from ._counts import Identity
from ._engine import Engine
from ._health import Doubt
from ._host_store import by_expert, gather_digests, slot_digests
from ._membership import GroupRecord, Membership
from ._migration import Live, Move
from ._slots import Slots, can_regroup, widths_of

log = logging.getLogger("eplb.worker")


_MOST_NAMED = 8
_NO_STORE = 'no host has a copy of the experts, which source="auto" keeps where it fits'
_STALE_STORE = "the host copy is stale, since the slots were written outside a pause or a reload did not complete"


def plan_refill(
    held: np.ndarray,
    experts: int,
    widths: Sequence[int],
    newcomers: Sequence[int],
    stores: Sequence[int],
    why_none: str = _NO_STORE,
) -> tuple[np.ndarray, list[Move]]:
    """A layout that has every expert, and the fewest copies that lead to it. Every rank computes the same.

    `held` `[layers, ranks, slots]` is what the ranks hold, with -1 where `newcomers` are to be filled; `stores` are
    the ranks that have a host store. A survivor changes only where an expert would otherwise have no slot.
    """
    replicas = replica_counts(held, experts)
    _check_possible(replicas, held.shape[1], widths, "" if stores else why_none)
    layout = held.copy()
    refills: list[Move] = []
    is_new = np.isin(np.arange(held.shape[1]), newcomers)
    drained = (held < 0).all((0, 2)) & ~is_new
    for layer, width in enumerate(widths):
        slots, counts = layout[layer, :, :width], replicas[layer]
        for expert in np.flatnonzero(counts == 0).tolist():
            _place(expert, slots, counts, held[layer, :, :width], is_new, drained)
        for rank, slot in np.argwhere((slots < 0) & is_new[:, None]).tolist():
            # The expert with the fewest copies, so that the next loss takes as few last ones as it can.
            expert = int(np.where(np.isin(np.arange(experts), slots[rank]), np.inf, counts).argmin())
            slots[rank, slot] = expert
            counts[expert] += 1
        kept = np.where(layout[layer] == held[layer], held[layer], -1)
        for rank, slot in np.argwhere(layout[layer] != held[layer]).tolist():
            expert = int(layout[layer, rank, slot])
            if holders := np.argwhere(kept == expert).tolist():
                sender, source = holders[len(refills) % len(holders)]
            else:
                sender, source = rank if rank in stores else stores[len(refills) % len(stores)], -1
            refills.append(Move(layer, rank, slot, expert, sender, source))
    return layout, refills


def _check_possible(replicas: np.ndarray, ranks: int, widths: Sequence[int], why_no_store: str) -> None:
    experts = replicas.shape[1]
    if (short := experts - ranks * min(widths)) > 0:
        raise LayoutError(
            f"{ranks} ranks with {min(widths)} slots each are {short} slots short of the {experts} experts. "
            "Regroup with more ranks, or start with more spare slots."
        )
    if (lost := np.argwhere(replicas == 0).tolist()) and why_no_store:
        names = ", ".join(f"expert {expert} of layer {layer}" for layer, expert in lost[:_MOST_NAMED])
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        raise LayoutError(f"no copy is left of {names}{more}: {why_no_store}. Load the model again and attach.")


def _place(
    expert: int, slots: np.ndarray, counts: np.ndarray, before: np.ndarray, is_new: np.ndarray, drained: np.ndarray
) -> None:
    """Give `expert` a slot that is empty, or whose expert has another copy."""
    rank, slot = np.nonzero((slots < 0) | (counts[slots] > 1))
    leaving, received = slots[rank, slot], (slots != before).sum(1)
    # The last key comes first: no drained rank, then a newcomer, an empty slot, and an even share of the copying.
    best = np.lexsort((-counts[leaving] * (leaving >= 0), received[rank], leaving >= 0, ~is_new[rank], drained[rank]))[
        0
    ]
    if leaving[best] >= 0:
        counts[leaving[best]] -= 1
    slots[rank[best], slot[best]], counts[expert] = expert, 1


class SurvivorState(NamedTuple):
    """What a survivor brings. Its own slots are the truth, even if the ranks had ended on different layouts."""

    held: list[list[int]]  # [layers, slots]
    digests: list[list[int]]  # of those slots
    whole: bool  # false if an error left slots unknown, which are then -1
    has_store: bool
    stale_fill: int
    groups: list[tuple[int, list[int], list[int]]]  # `name`, `earlier` and `updated` of `Slots.groups`, as of now
    instance: int
    epoch: int
    version: int
    plans_committed: int
    ranks_per_node: int  # 0 if the job started on one node


def gather_survivors(membership: Membership, own: SurvivorState | None) -> list[SurvivorState | None]:
    """The first words of `attach` and of `regroup`, which is how a newcomer learns that it is one."""
    return [state and SurvivorState(*state) for state in membership.gather(own)]


def check_can_regroup(engine: Engine) -> None:
    if not can_regroup(engine):
        raise InvalidArgumentError(f"{type(engine).__name__} cannot change its group. Implement Engine.regroup.")


def regroup(slots: Slots, live: Live, was: Identity, group: Any, per_node: int) -> tuple[Live, Identity]:
    """A survivor's part. Its daemon thread must be at rest."""
    unknown, formats = slots.health.unknown_slots, slots.staging.formats
    held = np.where(unknown, -1, live.layout[:, was.rank])
    digests = np.array([slot_digests(slots.engine, form, layer, held[layer]) for layer, form in enumerate(formats)])
    if (before := slots.groups[-1].digests) is not None:
        # A write outside a pause counts as a reload, and so is remembered even if this attempt overwrites the slot.
        slots.reloads += bool((np.take_along_axis(before, held, 1) != digests)[held >= 0].any())
    groups = [
        (each.name, [*each.earlier], [*each.updated, each.name] if slots.reloads > each.reloads else [*each.updated])
        for each in slots.groups
    ]
    own = SurvivorState(
        held.tolist(),
        digests.tolist(),
        not unknown.any(),
        slots.staging.store is not None,
        slots.health.stale_fill,
        groups,
        was.instance,
        was.epoch,
        live.version,
        live.plans_committed,
        per_node,
    )
    slots.membership = Membership(group, slots.membership.timeout)
    states = gather_survivors(slots.membership, own)
    slots.membership.together(lambda: check_can_regroup(slots.engine))
    return refill(slots, states, live, was.member)


class _Part(NamedTuple):
    """The survivors of one group that no other survivor has gone on from. There are several after a split."""

    ranks: list[int]
    groups: set[int]  # itself, and those that it came from
    updated: set[int]
    digests: np.ndarray  # [layers, experts]


def _stacked(states: Sequence[SurvivorState | None]) -> tuple[np.ndarray, np.ndarray]:
    """`held` and `digests` as `[layers, ranks, slots]`, with -1 for the other ranks."""
    nothing = np.full((2, *np.shape(next(filter(None, states)).held)), -1)
    held, digests = np.stack([np.array([state.held, state.digests]) if state else nothing for state in states], axis=2)
    return held, digests


def _parts(states: list[SurvivorState | None], experts: int) -> list[_Part]:
    served = {state.groups[0][0]: state.groups[0][1] for state in states if state}
    left, (held, digests), parts = set().union(*served.values()), _stacked(states), []
    for name in (name for name in served if name not in left):
        # Also a rank whose regroup failed when that of another had returned: it has that group's weights.
        updated = {
            rank: group[2] for rank, state in enumerate(states) if state for group in state.groups if group[0] == name
        }
        ranks = list(updated)
        found = by_expert(held[:, ranks], digests[:, ranks], experts)
        parts.append(_Part(ranks, {name, *served[name]}, set().union(*updated.values()), found))
    return parts


def _without_returners(states: list[SurvivorState | None], parts: list[_Part]) -> list[SurvivorState | None]:
    """A rank that may have missed an update counts as a newcomer. Raises if no part has had them all."""
    newest, kept = max(parts, key=lambda part: len(part.updated)), set()
    for part in parts:
        known = (part.digests >= 0) & (newest.digests >= 0)
        if (part.digests == newest.digests)[known].all() and (known.all() or part.updated == newest.updated):
            kept.update(part.ranks)
        elif not part.updated < newest.updated:
            raise LayoutError(
                f"ranks {newest.ranks} and ranks {part.ranks} each had updates of their own while they were apart, so "
                "it is not known whose weights are the newest. Regroup those that have the right weights, and let the "
                "others close their balancers and attach again."
            )
    return [state if rank in kept else None for rank, state in enumerate(states)]


def _good_stores(slots: Slots, states: list[SurvivorState | None], lost: np.ndarray) -> list[int]:
    """The ranks whose host copy has the `lost` experts, and what every survivor's slots hold now."""
    membership, store = slots.membership, slots.staging.store
    stale, offer = max(state.stale_fill for state in states if state), None
    is_trusted = states[membership.rank] and not slots.health.doubts(Doubt.WEIGHTS)
    if is_trusted and store and store.fills > stale and store.matches(*_stacked(states)) and store.has(lost):
        offer = store.digests[lost].tolist()
    offers = {rank: tuple(offer) for rank, offer in enumerate(membership.gather(offer)) if offer}
    return list(offers) if len(set(offers.values())) == 1 else []


def _record_group(slots: Slots, parts: list[_Part], layout: np.ndarray) -> None:
    membership, engine = slots.membership, slots.engine
    digests = by_expert(layout, gather_digests(engine, slots.staging.formats, layout, membership), engine.num_experts)
    earlier, updated = set().union(*(part.groups for part in parts)), set().union(*(part.updated for part in parts))
    name = membership.gather(secrets.randbits(62))[0]
    slots.groups.append(GroupRecord(name, list(earlier), list(updated), slots.reloads, digests))


def refill(slots: Slots, came: list[SurvivorState | None], own: Live, member: int) -> tuple[Live, Identity]:
    """Survivors and newcomers call it together. The engine gets the new group only once it has every expert."""
    membership, engine, staging = slots.membership, slots.engine, slots.staging
    if len({state.instance for state in came if state}) > 1:
        raise InvalidArgumentError("ranks of different jobs called regroup. A rank that joins calls attach instead.")
    parts = _parts(came, engine.num_experts)
    states = _without_returners(came, parts)
    survivors = [state for state in states if state]
    if came[membership.rank] and not states[membership.rank]:
        log.warning("rank %d was away, so all its experts are replaced by the others' present ones", membership.rank)
        slots.health.doubt(Doubt.WEIGHTS, "it was away")
    slots.check_same()
    held, _ = _stacked(states)
    layers, _, width = held.shape
    lost = replica_counts(held, engine.num_experts) == 0
    needs_store = any(state.has_store for state in survivors) and lost.any()
    staging.leave_group()
    layout, refills = plan_refill(
        held,
        engine.num_experts,
        widths_of(engine) or [width] * layers,
        newcomers=[rank for rank, state in enumerate(states) if not (state and state.whole)],
        stores=_good_stores(slots, states, lost) if needs_store else [],
        why_none=_STALE_STORE if needs_store else _NO_STORE,
    )
    staging.link(membership)
    arrived = [each for each in refills if each.rank == membership.rank]
    for each in arrived:  # for the next attempt, if this one fails
        slots.health.unknown_slots[each.layer, each.slot] = True
    slots.copy(refills)
    slots.survey()
    slots.match_replicas(layout)
    # From here on any rank may finish, and then this one must not count as having been away.
    _record_group(slots, parts, layout)
    membership.together(lambda: engine.regroup(membership.engine_group, layout))
    engine.agree_on_dispatch(membership)
    membership.together(lambda: slots.write_tables(layout))
    slots.health.stale_fill = max(state.stale_fill for state in came if state)
    hosts_with_store = {host for host, state in zip(staging.hosts, states, strict=True) if state and state.has_store}
    if not states[membership.rank] and staging.hosts[membership.rank] in hosts_with_store:
        staging.store = None  # or the host might go on with this rank's old copy, and let go of the good one
    slots.fill_store(layout)

    slots.staging.bytes_moved += sum(slots.staging.formats[each.layer].expert_bytes for each in arrived)
    if not membership.rank:
        log.info("regrouped as %d ranks, which moved %d experts", membership.size, len(refills))
    version, plans = max(state.version for state in came if state), max(state.plans_committed for state in survivors)
    per_node = survivors[0].ranks_per_node
    nodes = membership.size // per_node if per_node and membership.size % per_node == 0 else 1
    epoch = 1 + max(state.epoch for state in came if state)
    identity = Identity(membership.rank, survivors[0].instance, nodes, slots.options.groups, epoch, member)
    return Live(layout, version + 1, 0, plans, own.experts_moved + len(arrived)), identity
