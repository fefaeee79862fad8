"""A small MoE with random weights, and inputs whose topic shifts. It needs no download."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from eplb.serving._config import BUILT_IN_EXPERTS, RunConfig
from eplb.worker import DynamicDispatcher, ExpertParallelLayer

_LAYERS, _HIDDEN, _WIDTH, _TOP_K, _TOKENS, _STEPS, _TOPICS = 4, 64, 64, 2, 128, 192, 3


class Experts(nn.Module):
    """Gated MLPs, one per row of the weights."""

    def __init__(self, gate_up: torch.Tensor, down: torch.Tensor) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up, False), nn.Parameter(down, False)

    @classmethod
    def random(cls, experts: int, hidden: int, width: int, generator: torch.Generator) -> "Experts":
        gate_up = torch.randn(experts, hidden, 2 * width, generator=generator) / hidden**0.5
        return cls(gate_up, torch.randn(experts, width, hidden, generator=generator) / width**0.5)

    def forward(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        order = ids.flatten().argsort(stable=True)
        batches = hidden[order // ids.shape[1]].split(ids.flatten().bincount(minlength=len(self.down)).tolist())
        results = []
        for expert, rows in enumerate(batches):
            gate, up = (rows @ self.gate_up[expert]).chunk(2, dim=1)
            results.append((nn.functional.silu(gate) * up) @ self.down[expert])
        rows = hidden.new_empty(ids.numel(), hidden.shape[1]).index_copy_(0, order, torch.cat(results))
        return (rows.view(*ids.shape, hidden.shape[1]) * weights[..., None]).sum(1)

    def parallel(self, rank: int, ranks: int, spare_slots: int, mode: str, dispatch: str) -> ExpertParallelLayer:
        whole = dict(self.named_parameters())
        dispatcher = DynamicDispatcher.shard(whole, rank=rank, ranks=ranks, spare_slots=spare_slots, mode=mode)
        return ExpertParallelLayer(Experts(**dispatcher.weights), dispatcher, dispatch=dispatch)


class _Block(nn.Module):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.router = nn.Parameter(torch.randn(_HIDDEN, BUILT_IN_EXPERTS, generator=generator) / _HIDDEN**0.5, False)
        self.experts: nn.Module = Experts.random(BUILT_IN_EXPERTS, _HIDDEN, _WIDTH, generator)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        normed = nn.functional.rms_norm(hidden, (_HIDDEN,))
        scores, ids = (normed @ self.router).topk(_TOP_K + 1)
        # Weights fall to zero where the choice would flip, so that rounding cannot pass for a wrong answer.
        weights = torch.tanh(scores[:, :-1] - scores[:, -1:])
        return hidden + self.experts(normed, ids[:, :-1], weights)


def _model(device: torch.device) -> Any:
    generator = torch.Generator().manual_seed(0)
    return nn.Sequential(*(_Block(generator) for _ in range(_LAYERS))).to(device)


class ToyWorkload:
    groups = 1

    def __init__(self, config: RunConfig, rank: int, device: torch.device, seed: int | None = None) -> None:
        self._device, self._noise = device, torch.Generator().manual_seed(2 + (rank if seed is None else seed))
        self._topics = torch.randn(_TOPICS, _HIDDEN, generator=torch.Generator().manual_seed(1))
        self._reference = _model(device) if config.verify else None
        self.error = 0.0
        self.expected_steps = config.steps or _STEPS
        self.model = _model(device)
        dispatch = config.dispatch if config.balance else "static"
        for block in self.model:
            block.experts = block.experts.parallel(rank, config.ranks, config.spare_slots, config.mode, dispatch)

    def probe(self) -> None:
        self.model(torch.randn(_TOKENS, _HIDDEN, generator=torch.Generator().manual_seed(0)).to(self._device))

    def forward(self, step: int) -> None:
        topic = self._topics[step * _TOPICS // self.expected_steps]
        tokens = (torch.randn(_TOKENS, _HIDDEN, generator=self._noise) + topic).to(self._device)
        output = self.model(tokens)
        if self._reference is not None:
            self.error = max(self.error, largest_error(output, self._reference(tokens)))

    def passes(self) -> Iterator[None]:
        for step in range(self.expected_steps):
            self.forward(step)
            yield

    def finish(self) -> dict[str, Any]:
        return {"max_abs_error": self.error, "tolerance": 1e-4} if self._reference is not None else {}


def largest_error(served: torch.Tensor, expected: torch.Tensor) -> float:
    """A NaN counts as the largest float: `max` would skip it, and JSON cannot hold it."""
    difference = (served.float() - expected.float()).abs().masked_fill(served == expected, 0)
    return float(difference.nan_to_num(nan=torch.finfo(torch.float32).max).max())
