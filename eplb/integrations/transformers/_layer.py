"""The layer that stands where a block's `experts` stood, and what it knows of the running pass."""

import inspect
from typing import Any

import torch
from torch import nn

from eplb.worker import Balancer, ExpertParallelLayer


class RunningPass:
    """The attention mask of the forward pass that is running."""

    def __init__(self, base: nn.Module) -> None:
        self.idle = False  # its one token stands in for a batch, so that this rank computes for the others
        self.prefills = False
        self._mask: torch.Tensor | None = None
        self._length: int | None = None
        self._names = list(inspect.signature(base.forward).parameters)
        base.register_forward_pre_hook(self._enter, with_kwargs=True)
        base.register_forward_hook(self._leave, always_call=True)

    @torch.compiler.disable
    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        mask, cache = given.get("attention_mask"), given.get("cache", given.get("past_key_values"))
        self._mask = None
        if isinstance(mask, torch.Tensor) and mask.dim() == 2:
            # The mask also covers the cached tokens and, with a static cache, those still to come.
            self._mask = mask[:, 0 if cache is None else int(cache.get_seq_length()) :]
        lengths = [given[name].shape[1] for name in ("input_ids", "inputs_embeds") if given.get(name) is not None]
        self._length = max(lengths, default=None)
        # Continuous batching packs all requests into one row, and says how long the longest is.
        self.prefills = (given.get("max_length_q") or self._length or 1) > 1

    def _leave(self, *_: object) -> None:
        self._mask = None

    def valid(self, hidden: torch.Tensor) -> torch.Tensor | None:
        """Which rows of `hidden` are real tokens, if that is known."""
        mask, tokens = self._mask, len(hidden)
        if self.idle:
            return hidden.new_zeros(tokens, dtype=torch.bool)
        # A block may route only some of the pass's tokens, and then the mask says nothing about them.
        if mask is None or not self._length or tokens != len(mask) * self._length or tokens > mask.numel():
            return None
        return mask[:, : self._length].flatten()


class ParallelExperts(ExpertParallelLayer):
    """Keeps the block's own `experts` module as the kernel for this rank's slots."""

    def __init__(self, *args: Any, running: RunningPass, skip_padding: bool, weighs_inputs: bool, **rest: Any) -> None:
        super().__init__(*args, **rest)
        self._running, self._skip_padding, self._weighs_inputs = running, skip_padding, weighs_inputs

    @torch.compiler.disable
    def forward(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        rows = hidden.flatten(0, -2)
        valid = self._running.valid(rows)
        if not self._weighs_inputs:
            return self._compute(rows, ids, weights, valid).view(hidden.shape)
        # Each of a token's experts gets an input of its own, so each choice travels as a token.
        tokens, top_k = ids.shape
        scaled = (rows[:, None] * weights[..., None]).flatten(0, 1)
        valid = None if valid is None else valid.repeat_interleave(top_k)
        computed = self._compute(scaled, ids.reshape(-1, 1), weights.new_ones(tokens * top_k, 1), valid)
        return computed.unflatten(0, (tokens, top_k)).sum(1)

    def _compute(
        self, rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, valid: torch.Tensor | None
    ) -> torch.Tensor:
        if self._skip_padding or self._running.idle:
            return super().forward(rows, ids, weights, valid)
        return self._serve(rows, ids, weights, valid)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def balancer(self) -> Balancer | None:
        """The one that this layer was last attached to."""
        return self.dispatcher.state.balancer()

    def from_all_ranks(self, values: list[int]) -> list[list[int]]:
        return self._gather(torch.tensor([values], device=self.device)).tolist()  # host sync
