"""`eplb plan --current`: the placement in use, fitted to the load's layers and to the new number of ranks."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from eplb.core import InvalidArgumentError, replica_counts, slots_per_rank
from eplb.formats import FLAT_FORMATS, Placement, Recorded, name_layers, read_placement
from eplb.models import ExpertShape


def read_current(
    path: Path, recorded: Recorded, model: ExpertShape | None, ranks: int | None, current_ranks: int | None
) -> tuple[Placement, Recorded]:
    """The placement on its own ranks, and the load with the same layers: only one of them may have a draft layer."""
    placement = read_placement(path, current_ranks, recorded.layer_ids[0], model)
    if placement.format in FLAT_FORMATS and current_ranks is None:
        if ranks is None:
            raise InvalidArgumentError(
                f"a {placement.format} file does not say how many ranks there are. Give --ranks."
            )
        if placement.layout[0].size % ranks:
            raise InvalidArgumentError(
                f"the {placement.layout[0].size} slots per layer of {path} do not divide among {ranks} ranks. "
                "Check --ranks, or give --current-ranks if the file is for another number."
            )
        placement = replace(placement, layout=placement.layout.reshape(len(placement.layout), ranks, -1))
    _, layers, experts = recorded.counts.shape
    extra, notes = len(placement.layout) - layers, list(placement.notes)
    # With a model, both already hold all its MoE layers, so the difference can only be draft layers.
    drafts_only = model is not None or extra == 0 or (extra == 1 and placement.format != "sglang")
    if placement.experts != experts or not drafts_only:
        raise InvalidArgumentError(
            f"{path} has {len(placement.layout)} MoE layers of {placement.experts} experts, but the load has {layers} "
            f"of {experts}. Give files of one model, and --dense-layers or --model if only one of them counts dense "
            "layers."
        )
    if extra > 0:
        drafts = placement.positions[layers:]
        notes.append(f"The load lacks {name_layers(drafts)} of {path}: kept unbalanced, as the draft (MTP) layer.")
        counts = np.pad(recorded.counts, [(0, 0), (0, extra), (0, 0)])
        recorded = replace(recorded, counts=counts, layer_ids=placement.positions)
    elif extra < 0:
        notes.append(f"{path} lacks draft {name_layers(recorded.layer_ids[extra:])}, so its load was left out.")
        recorded = replace(recorded, counts=recorded.counts[:, :extra], layer_ids=recorded.layer_ids[:extra])
    return placement, replace(recorded, notes=(*recorded.notes, *notes))


def fit_current(path: Path, placement: Placement, ranks: int | None, spare_slots: int | None) -> np.ndarray:
    """The layout that a plan starts from. Ranks join and leave at the end, and keep their slots where that fits."""
    layers, old_ranks, old_slots = placement.layout.shape
    experts = placement.experts
    if ranks is None or ranks == old_ranks:
        spare = old_slots - slots_per_rank(experts, old_ranks, 0)
        if spare_slots not in (None, spare):
            raise InvalidArgumentError(
                f"{path} has {spare} spare slots per rank, not {spare_slots}. Leave out --spare-slots"
                + (", or give --current-ranks if it is for other ranks." if placement.format in FLAT_FORMATS else ".")
            )
        return placement.layout
    slots = slots_per_rank(experts, ranks, spare_slots or 0)
    if spare_slots is None:
        slots = max(slots, old_slots)
    start = np.full((layers, ranks, max(slots, old_slots)), -1)
    start[:, :old_ranks, :old_slots] = placement.layout[:, :ranks]
    return start if slots >= old_slots else _narrowed(start, slots, experts)


def _narrowed(layout: np.ndarray, slots: int, experts: int) -> np.ndarray:
    """Each rank gives up its empty slots, then the experts with the most replicas elsewhere."""
    replicas = replica_counts(layout, experts)
    layer = np.arange(len(layout))[:, None]
    narrow = np.empty((*layout.shape[:2], slots), np.int64)
    for rank in range(layout.shape[1]):
        held = layout[:, rank]
        order = np.argsort(np.where(held >= 0, replicas[layer, held], np.inf), axis=1, kind="stable")
        narrow[:, rank] = held[layer, np.sort(order[:, :slots])]
        dropped = held[layer, order[:, slots:]]
        np.subtract.at(replicas, (layer, dropped), dropped >= 0)
    return narrow
