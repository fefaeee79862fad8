"""What waking a slot costs on this device, in tokens."""

import time
from statistics import median_low

import torch

from eplb.worker._device import device_api
from eplb.worker.agree import Membership
from eplb.worker.native._pairing import MAX_WAKE_COST

_REPEATS = 5


def measure_wake_cost(device: torch.device) -> int:
    """The time to read a matrix for one token, over the time per token once there are enough to hide the reading.

    Both grow with the matrix, so the ratio is the device's and not the model's. It takes 150 MB for a moment.
    """
    api = device_api(device)
    # The matrices together exceed the caches, as a layer's experts do.
    count, width, tokens, dtype = (4, 4096, 2048, torch.bfloat16) if api else (32, 1024, 256, torch.float32)
    matrices = torch.ones(count, width, width, dtype=dtype, device=device)
    rows = torch.ones(tokens, width, dtype=dtype, device=device)

    def seconds(inputs: torch.Tensor, weights: torch.Tensor, calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            torch.bmm(inputs.expand(len(weights), -1, -1), weights)
        if api:
            api.synchronize(device)
        return (time.perf_counter() - began) / calls / len(weights)

    calls = 8 if api else 1  # so that the wait for the device is a small part
    reading = min(seconds(rows[:1], matrices, calls) for _ in range(_REPEATS))
    computing = min(seconds(rows, matrices[:1], calls) for _ in range(_REPEATS))
    return min(round(reading / (computing / tokens)), MAX_WAKE_COST)


def agreed_wake_cost(membership: Membership, device: torch.device) -> int:
    """The median of the ranks' measurements. All ranks call it together, and get the same."""
    return median_low(membership.gather(membership.together(lambda: measure_wake_cost(device))))
