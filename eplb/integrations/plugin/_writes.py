"""Whether code that we do not know has written into the slots, and whether it knew that the experts have moved.

An update changes a weight only a little. So the first bytes of a slot show whose successor it has been given.
"""

from typing import NamedTuple

import numpy as np
import torch

from eplb.integrations.plugin.tables import SlotEngine
from eplb.worker import as_bits

_VALUES = 128  # of each tensor in each slot
_LEAST_BYTES, _LEAST_KINDS = 256, 16  # fewer bytes, or bytes that are more alike, could match by chance
_MARGIN = 0.15  # in the share of equal bytes. Unrelated weights have under 0.1, and float32's next version 0.3

Samples = dict[tuple[int, str], np.ndarray]  # for each layer's tensor, bytes `[slots, width]`


class Found(NamedTuple):
    any: bool = False
    in_first_order: bool = False


def _first_values(slots: torch.Tensor) -> torch.Tensor:
    line = as_bits(slots)[..., None] if slots.dim() == 1 else as_bits(slots)
    while line.dim() > 2:
        line = line[:, 0]
    return line[:, :_VALUES].clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


class Writes:
    """Made while the slots are in their first order."""

    def __init__(self, engine: SlotEngine) -> None:
        self._engine, self._before = engine, Samples()
        self._first = self._sample()  # each slot when it last held its first expert

    def _sample(self) -> Samples:
        """Host sync."""
        engine, pieces, slots = self._engine, {}, self._engine.start_layout.shape[2]
        for layer in range(len(engine.start_layout)):
            for name, part in engine.weights(layer).items():
                if part[0].numel() and len(part) == slots:
                    stacks = [part] if isinstance(part, torch.Tensor) else [as_bits(each)[None] for each in part]
                    pieces[layer, name] = torch.cat([_first_values(each) for each in stacks]).to(engine.device)
        whole = torch.cat(list(pieces.values())).cpu().split([len(piece) for piece in pieces.values()])
        return {key: piece.numpy().reshape(slots, -1) for key, piece in zip(pieces, whole, strict=True)}

    def watch(self) -> None:
        self._before = self._sample()

    def forget(self) -> None:
        """Experts are about to move."""
        self._before = {}

    def look(self) -> Found:
        """At what has happened since `watch`."""
        engine, before, now, self._before = self._engine, self._before, self._sample(), {}
        held = engine.layout[:, engine.rank]
        moved = held != engine.start_layout[:, engine.rank]
        wrote, likeness, compared = bool(before) and before.keys() != now.keys(), np.zeros(3), 0
        for key, after in now.items():
            if (first := self._first.get(key)) is None or first.shape != after.shape:
                first = self._first[key] = np.zeros_like(after)
            if (earlier := before.get(key, after)).shape != after.shape:
                wrote = True
            elif (changed := (earlier != after).any(1)).any():
                wrote = True
                for slot in np.flatnonzero(changed & moved[key[0]]).tolist():
                    if len(np.unique(first[slot])) >= _LEAST_KINDS:
                        likeness += [
                            (after[slot] == each).sum() for each in (first[slot], earlier[slot], first[slot - 1])
                        ]
                        compared += after.shape[1]
            first[~moved[key[0]]] = after[~moved[key[0]]]
        return Found(wrote, compared >= _LEAST_BYTES and likeness[0] - likeness[1:].max() > _MARGIN * compared)
