"""Going on with another group: survivors keep their experts, and the missing ones are brought in."""

import logging
from typing import Any, NamedTuple

import numpy as np
import torch

from eplb.core import InvalidArgumentError, LayoutError
from eplb.worker._engine import Engine
from eplb.worker._settings import AttachOptions
from eplb.worker._slots import Slots, widths_of
from eplb.worker._term import Term
from eplb.worker.agree import Live, Membership, Refill, plan_refill
from eplb.worker.move import SlotCopy, copy_slots
from eplb.worker.record import Identity

log = logging.getLogger("eplb.worker")


class Past(NamedTuple):
    """What a survivor brings. Its own slots are the truth, even if the ranks had ended on different layouts."""

    held: list[list[int]]  # [layers, slots]
    whole: bool  # false if an error left slots unknown, which are then -1
    has_store: bool
    instance: int
    epoch: int
    version: int
    plans_committed: int
    ranks_per_node: int  # 0 if the job started on one node


def gather_pasts(membership: Membership, own: Past | None) -> list[Past | None]:
    """The first words of `attach` and of `regroup`, which is how a newcomer learns that it is one."""
    return [past and Past(*past) for past in membership.gather(own)]


def check_can_regroup(engine: Engine) -> None:
    if type(engine).regroup is Engine.regroup:
        raise InvalidArgumentError(f"{type(engine).__name__} cannot change its group. Implement Engine.regroup.")


def regroup(slots: Slots, settings: AttachOptions, term: Term, group: Any, per_node: int) -> tuple[Live, Identity]:
    """A survivor's part. Its daemon thread must be at rest."""
    live, was = term.migration.live, term.identity
    held = np.where(slots.unknown, -1, live.layout[:, was.rank]).tolist()
    has_store = not slots.stale and slots.staging.stored(0, 0) is not None
    progress = was.instance, was.epoch, live.version, live.plans_committed
    slots.doubt = "a regroup did not complete"
    term.voter.close()
    slots.membership = Membership(group, slots.membership.timeout)
    pasts = gather_pasts(slots.membership, Past(held, not slots.unknown.any(), has_store, *progress, per_node))
    slots.membership.together(lambda: check_can_regroup(slots.engine))
    return refill(slots, settings, pasts, live, was.member)


def refill(
    slots: Slots, settings: AttachOptions, pasts: list[Past | None], own: Live, member: int
) -> tuple[Live, Identity]:
    """Survivors and newcomers call it together. The engine gets the new group only once it has every expert."""
    membership, engine = slots.membership, slots.engine
    survivors = [past for past in pasts if past]
    if len({past.instance for past in survivors}) > 1:
        raise InvalidArgumentError("ranks of different jobs called regroup. A rank that joins calls attach instead.")
    membership.check_same(settings.shared(slots))
    layers, width = np.shape(survivors[0].held)
    held = np.stack([past.held if past else np.full((layers, width), -1) for past in pasts], axis=1)
    layout, refills = plan_refill(
        held,
        engine.num_experts,
        widths_of(engine) or [width] * layers,
        newcomers=[rank for rank, past in enumerate(pasts) if not (past and past.whole)],
        stores=[rank for rank, past in enumerate(pasts) if past and past.has_store],
    )
    arrived = [each for each in refills if each.target[0] == membership.rank]
    for each in arrived:  # for the next attempt, if this one fails
        slots.unknown[each.layer, each.target[1]] = True
    membership.together(lambda: _copy(slots, refills))
    membership.together(lambda: engine.regroup(membership.engine_group, layout))
    slots.agree_on_dispatch()
    membership.together(lambda: slots.write_tables(layout))
    mine = pasts[membership.rank]
    slots.staging.open(layout, membership, keep=bool(mine and mine.has_store))

    slots.staging.bytes_moved += sum(slots.staging.formats[each.layer].expert_bytes for each in arrived)
    if not membership.rank:
        log.info("regrouped as %d ranks, which moved %d experts", membership.size, len(refills))
    version, plans = max(past.version for past in survivors), max(past.plans_committed for past in survivors)
    per_node = survivors[0].ranks_per_node
    nodes = membership.size // per_node if per_node and membership.size % per_node == 0 else 1
    epoch = 1 + max(past.epoch for past in survivors)
    identity = Identity(membership.rank, survivors[0].instance, nodes, settings.groups, epoch, member)
    return Live(layout, version + 1, 0, plans, own.experts_moved + len(arrived)), identity


def _copy(slots: Slots, refills: list[Refill]) -> None:
    membership, engine = slots.membership, slots.engine
    between_slots = [SlotCopy(each.layer, (each.sender, each.slot), each.target) for each in refills if each.slot >= 0]
    copy_slots(engine, between_slots, membership, slots.device)
    # One order on all ranks, so these blocking calls cannot wait on each other in a circle.
    for layer, expert, (receiver, slot), sender, _ in (each for each in refills if each.slot < 0):
        if membership.rank not in (sender, receiver):
            continue
        form = slots.staging.formats[layer]
        if membership.rank != sender:
            row = torch.empty(form.size, dtype=torch.uint8, device="cpu")
            membership.gloo.recv([row], sender, 0).wait()
        elif (stored := slots.staging.stored(layer, expert)) is None:
            raise LayoutError(f"expert {expert} of layer {layer} is no longer in the host store of rank {sender}.")
        else:
            row = stored
        if membership.rank != receiver:
            membership.gloo.send([row], receiver, 0).wait()
            continue
        with torch.inference_mode():
            form.unpack(engine.weights(layer), slot, row)
