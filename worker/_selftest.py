"""Moving every expert once at the start, to find state that stays behind."""

from collections.abc import Callable

import numpy as np
import torch

from eplb.core import InvalidArgumentError, TransferError
from eplb.worker._slots import Slots
from eplb.worker.native import NativeEngine


def _outputs(slots: Slots, probe: Callable[[], object]) -> dict[str, torch.Tensor]:
    """What the probe gives, by the name that an error would use for it."""
    with torch.no_grad():
        if isinstance(slots.engine, NativeEngine):
            return {f"layer {name!r}": output for name, output in slots.engine.layer_outputs(probe).items()}
        if not isinstance(output := probe(), torch.Tensor):
            raise InvalidArgumentError("for an Engine, the self-test's function must return the model's output tensor.")
    return {"the model": output.to("cpu", copy=True)}


def _differs(before: torch.Tensor, after: torch.Tensor) -> bool:
    if before.shape != after.shape or not before.numel():
        return before.shape != after.shape
    # Another batch on another rank may round differently; a wrong weight or scale is far above this.
    allowed = max(1e-4, 4 * torch.finfo(before.dtype).eps) if before.is_floating_point() else 0
    before, after = before.double().nan_to_num(), after.double().nan_to_num()
    return bool((before - after).abs().max() > allowed * before.abs().max())


def run_self_test(slots: Slots, start: np.ndarray, probe: Callable[[], object]) -> None:
    """Hand each rank's experts to the next rank and back, and compare the outputs meanwhile."""
    membership = slots.membership
    before = membership.together(lambda: _outputs(slots, probe))
    shifted = slots.migrate(start, np.roll(start, 1, axis=1))
    after = membership.together(lambda: _outputs(slots, probe))
    slots.rearrange(shifted, start)
    # In the order of the calls, since every layer after a wrong one differs too.
    wrong = np.any(membership.gather([_differs(output, after[name]) for name, output in before.items()]), axis=0)
    if wrong.any():
        raise TransferError(
            f"self-test: {list(before)[int(wrong.argmax())]} gave another output after its experts moved. Some state "
            "of an expert, such as a scale, stayed behind. Give eplb every tensor that belongs to an expert."
        )
