"""Planning all layers, which share the limits on moves and the budget of slots."""

import heapq
from functools import partial

import numpy as np

from eplb.core import replica_counts
from eplb.planner._forecast import Forecast
from eplb.planner._jit import kernel
from eplb.planner._layer import UNLIMITED, Layer
from eplb.planner._options import Site

HIGHEST_FEE = 0.25


class Model:
    """Layouts here are `[layers, ranks that are up, slots]`, and layer `i` uses the first `slots[i]` of each rank."""

    def __init__(self, site: Site, forecast: Forecast) -> None:
        self.site, self.forecast = site, forecast
        self._mean, self._settled = np.maximum(forecast.mean - forecast.fixed, 0), forecast.settled().tolist()
        # A stable argsort, to seven digits. Sorting keys that end in the index is several times faster.
        keys = self._mean.astype(np.float32).view(np.int32) * np.int64(-(2**32)) + np.arange(self._mean.shape[1])
        self._order = np.sort(keys) & 0xFFFFFFFF

    def layer(self, index: int) -> Layer:
        """Made anew each time, so that one layer's covariance is in memory at once."""
        return Layer(
            self.site,
            self._mean[index],
            self.forecast.fixed[index],
            self._order[index],
            partial(self.forecast.covariance, index, self.site.groups),
            self.site.pins.get(index, []),
            self._settled[index],
        )

    def spread(self, budget: int, busy: np.ndarray) -> np.ndarray:
        """Slots per rank for each layer. One at a time, they go to the layer whose expected peak falls most."""
        slots = self.site.fewest_slots.copy()

        def peak(index: int, size: int) -> float:
            if not busy[index]:
                return np.inf if size > slots[index] else 0.0
            layer = self.layer(index)
            layout = layer.fresh(size, exact=False)
            return layer.improve(layout, layout, 0.0, np.zeros(layer.ranks + 1, np.int64), local=self.site.local)

        offers: list[tuple[float, int, float]] = []

        def offer(index: int, now: float) -> None:
            if slots[index] < self.site.most_slots[index]:
                then = peak(index, slots[index] + 1)
                heapq.heappush(offers, (then - now if busy[index] else np.inf, index, then))

        for index in range(len(slots)):
            offer(index, peak(index, slots[index]))
        while offers and slots.sum() < budget:
            _, index, now = heapq.heappop(offers)
            slots[index] += 1
            offer(index, now)
        return slots

    def fresh(self, slots: np.ndarray, width: int) -> np.ndarray:
        # One step or total says nothing about noise, so it is fitted exactly.
        exact = not self.forecast.steps.size
        layout = np.full((len(slots), len(self.site.up), width), -1)
        for index, size in enumerate(slots.tolist()):
            layout[index, :, :size] = self.layer(index).fresh(size, exact)
        return layout

    def repaired(self, current: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`current` with second copies and unused columns emptied, and the nearest valid layout."""
        used = np.arange(current.shape[2]) < slots[:, None, None]
        kept = np.where(used, current, -1)
        order = np.argsort(kept, kind="stable")
        ordered = np.take_along_axis(kept, order, -1)
        ordered[..., 1:][ordered[..., 1:] == ordered[..., :-1]] = -1
        np.put_along_axis(kept, order, ordered, -1)
        broken = ((kept < 0) & used).any((1, 2)) | ~replica_counts(kept, self.forecast.mean.shape[1]).all(1)
        valid = kept.copy()
        for index in {*np.flatnonzero(broken).tolist(), *self.site.pins}:
            valid[index, :, : slots[index]] = self.layer(index).repaired(kept[index, :, : slots[index]])
        return kept, valid

    def replanned(
        self,
        current: np.ndarray,
        valid: np.ndarray,
        slots: np.ndarray,
        busy: np.ndarray,
        fee: float,
        limits: tuple[int | None, int | None],
    ) -> np.ndarray:
        """Improve the `busy` layers of `valid`, within `limits` on the moves from `current`: per rank and in all."""
        layers = [(index, np.s_[index, :, : slots[index]]) for index in np.flatnonzero(busy).tolist()]
        free = valid.copy()
        for index, part in layers:
            free[part] = self.layer(index).replanned(valid[part], current[index], fee)
        if limits == (None, None):
            return free
        per_rank, in_all = (UNLIMITED if limit is None else min(limit, UNLIMITED) for limit in limits)
        allowed = np.array([per_rank] * len(self.site.up) + [in_all])
        if (moves(current, free) <= allowed).all():
            return free

        layout, room, local = valid.copy(), allowed - moves(current, valid), np.full(len(slots), self.site.local)
        for index, part in layers if self.site.local else []:
            layer = self.layer(index)
            if not layer.is_local(valid[part], like=free[part]):  # groups change nodes whole or not at all
                one = slice(index, index + 1)
                needed = moves(current[one], free[one]) - moves(current[one], valid[one])
                if (needed <= np.maximum(room, 0)).all():
                    layout[index] = free[index]
                    room -= needed
                else:
                    local[index] = layer.is_local(valid[part])
        # As the fee falls, the moves that gain most are made first, whichever layer they are in.
        fees = [max(fee, 1e-6)]
        while fees[-1] < HIGHEST_FEE:
            fees.append(2 * fees[-1])
        for rung in reversed(fees):
            for index, part in layers:
                if room[-1] <= 0 or room[:-1].max() <= 0:
                    return layout
                improved = layout[part].copy()
                self.layer(index).improve(improved, current[index], rung, room, local=local[index])
                layout[part] = improved
        return layout

    def is_local(self, layout: np.ndarray, slots: np.ndarray, busy: np.ndarray) -> bool:
        """Whether the `busy` layers keep their groups on nodes, as far as the site asks for that."""
        layers = np.flatnonzero(busy & self.site.local).tolist()
        return all(self.layer(index).is_local(layout[index, :, : slots[index]]) for index in layers)


@kernel
def moves(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The experts that arrive on each rank, followed by their sum."""
    layers, ranks, slots = after.shape
    arrived = np.zeros(ranks + 1, np.int64)
    for layer in range(layers):
        for rank in range(ranks):
            for expert in after[layer, rank]:
                new = expert >= 0
                for slot in range(slots):
                    new &= before[layer, rank, slot] != expert
                arrived[rank] += new
                arrived[ranks] += new
    return arrived


@kernel
def return_to_slots(before: np.ndarray, after: np.ndarray) -> None:
    """Reorder each rank of `after` so that survivors are in their slots. Unlike `keep_slots`, this allows -1."""
    layers, ranks, slots = after.shape
    for layer in range(layers):
        for rank in range(ranks):
            old, new = before[layer, rank], after[layer, rank]
            for slot in range(slots):
                for other in range(slots if 0 <= old[slot] != new[slot] else 0):
                    if new[other] == old[slot]:
                        new[slot], new[other] = new[other], new[slot]
