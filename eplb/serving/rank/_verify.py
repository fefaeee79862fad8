"""Comparing every served pass with the model as transformers itself loads it.

The passes wait on disk, so that the whole model is loaded only when the ranks' memory is free again.
"""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import nn

from eplb.serving.rank._toy import largest_error

Pass = dict[str, torch.Tensor]

_TIE = 1e-5


class PassLog:
    """This rank's logits and routing, pass by pass."""

    def __init__(self, layers: Sequence[str], model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._sizes: list[int] = []
        self._routing: Pass = {}
        for name in layers:
            model.get_submodule(name).register_forward_pre_hook(partial(self._note_routing, name))

    def _note_routing(self, name: str, module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        self._routing |= {f"{name}.ids": inputs[1], f"{name}.weights": inputs[2]}

    def add(self, logits: torch.Tensor) -> None:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in {**self._routing, "logits": logits}.items()}
        self._sizes.append(self._file.write(save(tensors)))

    def send_all(self) -> None:
        """On every rank but 0, while rank 0 reads."""
        with self._file:
            self._file.seek(0)
            for size in self._sizes:
                dist.send(torch.tensor([size], device=self._device), 0)
                dist.send(torch.frombuffer(bytearray(self._file.read(size)), dtype=torch.uint8).to(self._device), 0)

    def reader(self) -> Callable[[int], Pass]:
        """On rank 0: a function that gives a rank's next pass."""
        self._file.seek(0)
        own_sizes = iter(self._sizes)

        def take(rank: int) -> Pass:
            if rank == 0:
                data = self._file.read(next(own_sizes))
            else:
                size = torch.zeros(1, dtype=torch.int64, device=self._device)
                dist.recv(size, rank)
                received = torch.empty(int(size), dtype=torch.uint8, device=self._device)
                dist.recv(received, rank)
                data = received.cpu().numpy().tobytes()
            return {name: tensor.to(self._device) for name, tensor in load(data).items()}

        return take


class Comparison:
    """Runs the unsharded model beside served passes.

    Other batch sizes round differently, so where two experts' scores tie, the routers may pick different ones and
    both be right. There the unsharded model follows the served choice, and the tie is counted.
    """

    def __init__(self, reference: nn.Module, layers: Sequence[str]) -> None:
        self._served: Pass = {}
        self._error, self._same_tokens, self._ties = 0.0, True, 0
        for name in layers:
            reference.get_submodule(name).register_forward_pre_hook(partial(self._follow_ties, name))

    def _follow_ties(self, name: str, module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        if len(inputs) != 3:  # as in Llama 4, whose experts are not told the routing
            return inputs
        hidden, ids, weights = inputs
        served_ids, served_weights = self._served[f"{name}.ids"], self._served[f"{name}.weights"]
        other_experts = (ids.sort().values != served_ids.sort().values).any(1, keepdim=True)
        same_scores = ((weights.sort().values - served_weights.sort().values).abs() <= _TIE).all(1, keepdim=True)
        tied = other_experts & same_scores
        self._ties += int(tied.sum())
        return hidden, served_ids.where(tied, ids), served_weights.where(tied, weights)

    def check(self, served: Pass, forward: Callable[[], torch.Tensor]) -> None:
        self._served = served
        expected = forward()
        self._error = max(self._error, largest_error(served["logits"], expected))
        self._same_tokens &= torch.equal(served["logits"].argmax(1), expected.argmax(1))

    def result(self) -> dict[str, Any]:
        return {"max_abs_error": self._error, "texts_match": self._same_tokens, "router_ties": self._ties}
