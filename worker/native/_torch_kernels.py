"""Counting and routing in plain torch: the reference for the other kernels, and the path of NPUs and torch.compile.

Shapes never depend on values, and nothing is read back. For Ascend's AI Core, counts are int32, sort keys are
float32, and lookups use `take` or `index_select`, since `gather` would copy an expanded table.
"""

import torch

from ._tables import LANE_PERIOD, SPREAD, LevelTables, TableShape, Tally


def _counted(ids: torch.Tensor, tally: Tally) -> torch.Tensor | None:
    """Flags that broadcast to `ids`, or None if all rows count."""
    real = tally.valid
    if real is not None:
        real = real.bool() if real.dim() else torch.arange(len(ids), dtype=torch.int32, device=ids.device) < real
        real = real.reshape([ids.shape[0]] + [1] * (ids.dim() - 1))
    if tally.enabled is None:
        return real
    return tally.enabled.bool() if real is None else real & tally.enabled.bool()


def _add_ones(counts: torch.Tensor, index: torch.Tensor, ones: torch.Tensor) -> torch.Tensor:
    rows = index.numel()
    # Exactly as long as the index: under deterministic algorithms, older torch takes no longer source.
    return counts.scatter_add_(0, index.flatten(), ones[:rows] if rows <= len(ones) else ones[:1].expand(rows))


def count(ids: torch.Tensor, tally: Tally, ones: torch.Tensor) -> None:
    _count_clamped(ids.long().clamp(-1, len(tally.counts) - 2), tally, ones)


def _count_clamped(clamped: torch.Tensor, tally: Tally, ones: torch.Tensor) -> None:
    real = _counted(clamped, tally)
    _add_ones(tally.counts, clamped + 1 if real is None else (clamped + 1) * real, ones)


def route(
    ids: torch.Tensor,
    table: torch.Tensor,
    shape: TableShape,
    tally: Tally | None,
    load: torch.Tensor | None,
    keep_padding: bool,
    dtype: torch.dtype,
    lanes: torch.Tensor,
    ones: torch.Tensor,
) -> torch.Tensor:
    rows, clamped = ids.numel(), ids.long().clamp(-1, shape.experts)
    starts = lanes if rows <= LANE_PERIOD else lanes.repeat(-(-rows // LANE_PERIOD))
    slots = table.take(starts[:rows].view(ids.shape) + clamped)
    if shape.level or keep_padding or (tally is not None and tally.by_slot):
        known = (clamped >= 0) & (clamped < shape.experts)
    if shape.level:
        tables = LevelTables.within(table[shape.lane_entries :], shape.ranks, shape.slots)
        levelled = _level(clamped.where(known, shape.experts).flatten(), tables, shape, load, ones)
        slots = levelled.view(ids.shape).where(known, slots)
    if tally is not None and tally.by_slot:
        real = _counted(ids, tally)
        tally.counts.scatter_add_(
            0, slots.flatten(), (known if real is None else known & real).flatten().to(tally.counts.dtype)
        )
    elif tally is not None:
        _count_clamped(clamped, tally, ones)
    return (slots.where(known, -1) if keep_padding else slots).to(dtype)


def _level(
    keys: torch.Tensor, tables: LevelTables, shape: TableShape, load: torch.Tensor | None, ones: torch.Tensor
) -> torch.Tensor:
    """Slots for the flat ids `keys`, in which padding is `experts`. An expert's rows fill its replicas in order."""
    own = _add_ones(ones.new_zeros(shape.experts + 1), keys, ones)[:-1]
    total = own if load is None else torch.maximum(load.clamp(0, 2**30 // shape.experts).int(), own)
    shares = _shares(total, tables, shape, blind=load is None and shape.sources > 1)
    # Where each slot's rows end, among all rows sorted by expert.
    ends = shares.index_select(0, tables.order).cumsum(0, dtype=torch.int32).long()
    if load is not None:
        expert = tables.held.index_select(0, tables.order)
        mine, all_ranks, my_start, start = (
            part.index_select(0, expert).long() for part in (own, total, _starts(own), _starts(total))
        )
        rounding = all_ranks * shape.turn // shape.sources
        ends = my_start + ((ends - start) * mine + rounding) // all_ranks.clamp(min=1)
    passed = _add_ones(ones.new_zeros(len(keys) + 1), ends, ones)[:-1].cumsum(0, dtype=torch.int32)
    in_order = tables.order.index_select(0, passed.clamp(max=len(ends) - 1)).int()
    return torch.empty_like(in_order).scatter_(0, keys.float().argsort(stable=True), in_order).long()


def _starts(counts: torch.Tensor) -> torch.Tensor:
    return counts.cumsum(0, dtype=torch.int32) - counts


def _shares(load: torch.Tensor, tables: LevelTables, shape: TableShape, blind: bool) -> torch.Tensor:
    """Rows for each global slot.

    A `blind` rank has only its own counts. It cannot know which slots the others wake, so it leaves small experts at
    home, where all ranks leave them, and levels only the rows of the large ones.
    """
    rows, replicas, place, wake = (
        load.index_select(0, tables.held),
        tables.replicas.int(),
        tables.place.int(),
        tables.wake.int(),
    )
    least = SPREAD * wake // (shape.sources if blind else 1)
    even = rows // replicas + ((place + (shape.turn if blind else 0)) % replicas < rows % replicas)
    start = torch.where(rows >= least * replicas, even, rows * (place == 0)) * (place >= 0)
    wakes = shape.wakes and not blind
    before = (start + wake * (start > 0) if wakes else start).view(shape.ranks, -1).sum(1, dtype=torch.int32)
    shares, time = start.clone(), before
    for offered, partner in zip(tables.offered, tables.partner, strict=True):
        mine = shares.index_select(0, offered)
        theirs = mine.index_select(0, partner)
        awake = time + wake * (mine == 0) if wakes else time  # the time as if this slot were awake
        gap = awake - awake.index_select(0, partner)
        kept = mine - gap.div(2, rounding_mode="trunc").maximum(-theirs).minimum(mine)
        if wakes:
            # A second slot wakes only if that beats giving all rows to the faster rank by half its cost.
            both, ahead = mine + theirs, gap - mine + theirs
            whole = torch.where(ahead == 0, mine, both * (ahead < 0))
            kept = whole.where((mine.minimum(theirs) == 0) & (both - ahead.abs() < wake), kept)
            time = awake + kept - mine - wake * (kept == 0)
        else:
            kept = kept.where(mine + theirs >= 2 * least, mine) if shape.wakes else kept
            time = time + kept - mine
        shares.scatter_(0, offered, kept)
    # With a wake cost, moves that left the peak where it was are undone.
    return shares.where((time.max() < before.max()) | (wake == 0), start) if wakes else shares
