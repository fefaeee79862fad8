"""An expert-parallel MoE layer on torch.distributed."""

import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from eplb.core import InvalidArgumentError, LayoutError, check_choice

from .._membership import rank_and_size
from ._collector import ExpertLoadCollector
from ._dispatcher import DynamicDispatcher

DISPATCHES = ("split", "static")


class _Delivery(NamedTuple):
    """A row is one token on its way to one of its experts."""

    rows: torch.Tensor  # for this rank to compute, ordered by the rank that they came from
    slots: torch.Tensor  # the local slot of each
    received: list[int]  # rows from each rank
    sent: list[int]  # this rank's rows on each rank
    order: torch.Tensor  # this rank's rows, in the order in which they come back


class ExpertParallelLayer(nn.Module):
    """Sends each token to the ranks that hold its experts, and sums the results.

    `experts(rows [n, hidden], slots [n, 1], weights [n, 1]) -> [n, hidden]` computes with this rank's slots, which
    `dispatcher` manages. With `dispatch="split"` each step's tokens are shared between replicas as `eplb.split`
    does, at the dispatcher's `wake_cost`; with "static" they follow `dispatcher.route`. Every rank calls the layer at
    every step, if need be with no tokens. Its messages vary in size, so it syncs with the host and cannot be captured
    in a graph.
    """

    _uncompiled: ClassVar[Callable[..., torch.Tensor] | None] = None

    def __init__(
        self,
        experts: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor],
        dispatcher: DynamicDispatcher,
        *,
        group: Any = None,
        dispatch: str = "split",
    ) -> None:
        super().__init__()
        check_choice("dispatch", dispatch, DISPATCHES)
        self.experts, self.dispatcher, self._dispatch = experts, dispatcher, dispatch
        self.expert_load_collector = ExpertLoadCollector(dispatcher.num_experts, dispatcher.state.table.device)
        self.row_format: tuple[int, torch.dtype] | None = None  # private: the width and type of the last pass's rows
        self.join(group)
        if dispatch == "split":
            dispatcher.state.rule = "split"

    def join(self, group: Any) -> None:
        """Private: serve in `group`, which the dispatcher is already made for."""
        dispatcher = self.dispatcher
        self._rank, self._ranks = rank_and_size(group)
        if (dispatcher.rank, len(dispatcher.layout)) != (self._rank, self._ranks):
            raise InvalidArgumentError(
                f"the dispatcher is for rank {dispatcher.rank} of {len(dispatcher.layout)}, but this is rank "
                f"{self._rank} of {self._ranks}. Initialise torch.distributed and pass the expert-parallel `group`."
            )
        self._group, self._slots = group, dispatcher.layout.shape[1]
        self._share_out: Callable[..., tuple[np.ndarray, np.ndarray]] | None = None
        if self._dispatch == "split" and dispatcher.layout.size > dispatcher.num_experts:
            from eplb.planner import share_out  # loads numba

            self._share_out = share_out
            # Compiled now rather than in the first step.
            nothing = np.zeros((1, dispatcher.num_experts), np.int64)
            share_out(nothing, dispatcher.layout, 0, int(dispatcher.state.wake_cost != 0))
        self.rows_computed = self.passes = 0

    def forward(
        self,
        hidden: torch.Tensor,
        expert_ids: torch.Tensor,
        weights: torch.Tensor,
        valid: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`hidden` is `[tokens, hidden]`, `expert_ids` and `weights` `[tokens, top_k]`.

        Tokens where `valid` `[tokens]` is false are padding: not counted, not computed, and zero in the result.
        An id out of range, such as -1, adds nothing to its token's result.
        """
        # As a decorator, `disable` would import torch's compiler in every rank, which takes as long as torch itself.
        if "torch._dynamo" not in sys.modules:
            return self._serve_real(hidden, expert_ids, weights, valid)
        if ExpertParallelLayer._uncompiled is None:
            ExpertParallelLayer._uncompiled = torch.compiler.disable(ExpertParallelLayer._serve_real)
        return ExpertParallelLayer._uncompiled(self, hidden, expert_ids, weights, valid)

    def _serve_real(
        self, hidden: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor, valid: torch.Tensor | None
    ) -> torch.Tensor:
        if valid is None:
            return self._serve(hidden, expert_ids, weights, None)
        if valid.numel() != len(hidden):
            raise InvalidArgumentError(f"valid has {valid.numel()} entries for {len(hidden)} tokens.")
        real = valid.flatten().nonzero().flatten()  # host sync
        return torch.zeros_like(hidden).index_copy_(
            0, real, self._serve(hidden[real], expert_ids[real], weights[real], None)
        )

    @torch.no_grad()
    def _serve(
        self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, counted: torch.Tensor | None
    ) -> torch.Tensor:
        deliver = self._all_to_all if self.dispatcher.mode == "a2a" else self._all_gather
        delivery = deliver(hidden, ids.long(), counted)
        computed = delivery.rows
        self.rows_computed, self.row_format = len(computed), (hidden.shape[1], hidden.dtype)
        if len(computed):
            with self.expert_load_collector.timed(len(computed)):
                computed = self.experts(computed, delivery.slots[:, None], hidden.new_ones(len(computed), 1))
        returned = self._exchange(computed.to(hidden.dtype), delivery.received, delivery.sent)
        rows = returned.new_zeros(ids.numel(), hidden.shape[1]).index_copy_(0, delivery.order, returned)
        # Summed at the token's own rank in the router's order, so that the sum does not depend on the layout.
        return (rows.view(*ids.shape, hidden.shape[1]) * weights[..., None]).sum(1).to(hidden.dtype)

    def _all_to_all(self, hidden: torch.Tensor, ids: torch.Tensor, counted: torch.Tensor | None) -> _Delivery:
        if self._share_out:
            self.expert_load_collector.collect(ids, counted)
            keys = _keys(ids, self.dispatcher.num_experts)
            # One gather serves both to split the tokens and to size the messages.
            counts = self._gather_counts(_count(keys, self.dispatcher.num_experts))
            flow, order = self._split(counts, keys, self._rank)
        else:
            keys = self._route(ids, counted)
            flow, order = self._gather_counts(_count(keys, self._ranks * self._slots)), _sorted(keys)
        flow = flow.reshape(self._ranks, self._ranks, self._slots)
        sent, arriving = flow[self._rank].sum(1).tolist(), flow[:, self._rank]
        received, order = arriving.sum(1).tolist(), order[: sum(sent)]
        local = np.repeat(np.arange(arriving.size) % self._slots, arriving.ravel())
        rows = self._exchange(hidden[order // ids.shape[1]], sent, received)
        return _Delivery(rows, torch.from_numpy(local).to(ids.device), received, sent, order)

    def _all_gather(self, hidden: torch.Tensor, ids: torch.Tensor, counted: torch.Tensor | None) -> _Delivery:
        top_k = ids.shape[1]
        tokens = self._gather_counts(ids.new_tensor([len(ids)], dtype=torch.int32))[:, 0].tolist()
        flags = ids.new_ones(len(ids)) if counted is None else counted.long().flatten()
        routed = self._gather(torch.cat([ids, flags[:, None]], 1), tokens)
        hidden, ids, counted = self._gather(hidden, tokens), routed[:, :top_k].contiguous(), routed[:, top_k] != 0
        # Every rank computes this from the same ids and layout, so all choose the same replica.
        if self._share_out:
            self.expert_load_collector.collect(ids, counted)
            keys = _keys(ids, self.dispatcher.num_experts)
            counts = _count(keys, self.dispatcher.num_experts)[None].cpu().numpy().astype(np.int64)  # host sync
            (shares,), rows = self._split(counts, keys, 0)
            in_order = torch.from_numpy(np.repeat(np.arange(len(shares)), shares)).to(ids.device)
            slots = torch.full_like(keys, len(shares)).index_copy_(0, rows, in_order)
        else:
            slots = self._route(ids, counted)
        by_source = (slots // self._slots).split([count * top_k for count in tokens])
        flow = torch.stack([_count(ranks, self._ranks) for ranks in by_source]).cpu()  # host sync
        mine = (slots // self._slots == self._rank).nonzero().flatten()
        received, sent = flow[:, self._rank].tolist(), flow[self._rank].tolist()
        order = _sorted(by_source[self._rank])[: sum(sent)]
        return _Delivery(hidden[mine // top_k], slots[mine] % self._slots, received, sent, order)

    def _route(self, ids: torch.Tensor, counted: torch.Tensor | None) -> torch.Tensor:
        slots = self.dispatcher.route(ids, counted, collector=self.expert_load_collector, keep_padding=True)
        return _keys(slots, self._ranks * self._slots)

    def _split(self, counts: np.ndarray, keys: torch.Tensor, source: int) -> tuple[np.ndarray, torch.Tensor]:
        """Each source's rows for each global slot, and the rows of `source` in the order of their slots."""
        assert self._share_out is not None
        state = self.dispatcher.state
        flow, by_slot = self._share_out(counts, state.layout, source, state.router.wake_cost)
        return flow, reorder(_sorted(keys), by_slot)

    def _gather_counts(self, counts: torch.Tensor) -> np.ndarray:
        """`[ranks, counts]` on the host. It is each pass's first exchange, and so also compares the layouts."""
        digest = self.dispatcher.state.digest
        gathered = self._gather(torch.cat([counts.new_tensor(digest), counts])[None]).cpu().numpy()  # host sync
        self.passes += 1
        digests = gathered[:, : len(digest)]
        if (digests != digests[0]).any():
            others = np.flatnonzero((digests != digests[0]).any(1)).tolist()
            raise LayoutError(
                f"ranks {others} hold another layout or wake_cost than rank 0, so this pass would be wrong. Build "
                "every rank's layers alike, or reload them with one layout."
            )
        return gathered[:, len(digest) :].astype(np.int64)

    def _gather(self, part: torch.Tensor, lengths: list[int] | None = None) -> torch.Tensor:
        """Every rank's `part`, joined; `lengths` when they differ."""
        if self._ranks == 1:
            return part
        lengths = lengths or [len(part)] * self._ranks
        padded = part.new_zeros(max(*lengths, 1), *part.shape[1:])
        padded[: len(part)] = part
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=self._group)
        return torch.cat([gathered[:length] for gathered, length in zip(parts, lengths, strict=True)])

    def _exchange(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        if self._ranks == 1:
            return rows
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=self._group)
        return arrived


def _keys(ids: torch.Tensor, size: int) -> torch.Tensor:
    """Flat, with `size` for every id out of range, so that those rows sort last and are never sent."""
    return ids.flatten().where(ids.flatten() >= 0, size).clamp_(max=size)


def _count(keys: torch.Tensor, size: int) -> torch.Tensor:
    counts = keys.new_zeros(size + 1, dtype=torch.int32)
    return counts.scatter_add_(0, keys, torch.ones_like(keys, dtype=torch.int32))[:size]


def _sorted(keys: torch.Tensor) -> torch.Tensor:
    # Ascend sorts integers on its slow AI CPU.
    return (keys if keys.is_cpu else keys.float()).argsort(stable=True)


def reorder(rows: torch.Tensor, permutation: np.ndarray) -> torch.Tensor:
    return rows.index_select(0, torch.from_numpy(permutation).to(rows.device))
