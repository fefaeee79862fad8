"""The routing table, built on the host. A row is one token on its way to one of its experts.

Static dispatch is one lookup: each row has a fixed lane, and each lane has a slot for every expert.
"""

from functools import cache

import numpy as np
import torch

# Row r has lane `(r % LANE_PERIOD * LANE_STEP % LANE_PERIOD) * lanes // LANE_PERIOD`. The step is the period's golden
# section, which fills the lanes evenly also for tokens that repeat, and the product fits 32 bits.
LANE_PERIOD, LANE_STEP = 2**16, 25033


def lane_count(ranks: int, mode: str) -> int:
    # All-to-all: the ranks' lanes interleave, so a dozen each are enough. 60 divides by 1 to 6 replicas.
    return 12 if mode == "a2a" else 60 * -(-ranks // 30)


def lane_table(layout: np.ndarray, experts: int, rank: int, mode: str) -> np.ndarray:
    """`[lanes, 1 + experts + 1]` of global slots. Each replica gets an equal run of its expert's lanes.

    The first and last columns are for ids below and above the range, and spread them over the ranks.
    """
    lanes = lane_count(len(layout), mode)
    # In all-gather mode, ranks with different tables would compute a token twice, or not at all.
    sources, turn = (len(layout), rank) if mode == "a2a" else (1, 0)
    held = layout.ravel()
    filled = np.flatnonzero(held >= 0)
    by_expert = filled[np.argsort(held[filled], kind="stable")]
    replicas = np.bincount(held[filled], minlength=experts)
    first = np.cumsum(replicas) - replicas
    table = np.empty((lanes, experts + 2), np.int64)
    table[:, 1:-1] = by_expert[first]
    shared = np.flatnonzero(replicas > 1)
    # Each rank and expert starts elsewhere, or batches of one token would all go to the first replica.
    place = ((np.arange(lanes) + turn * lanes // sources) % lanes * sources + turn)[:, None]
    chosen = (place * replicas[shared] // (lanes * sources) + shared) % replicas[shared]
    table[:, 1 + shared] = by_expert[first[shared] + chosen]
    table[:, [0, -1]] = filled[place * len(filled) // (lanes * sources)]
    return table


def lane_starts(lanes: int, experts: int) -> torch.Tensor:
    """`[LANE_PERIOD]`: where expert 0 of each row's lane is in the flattened table."""
    lane = np.arange(LANE_PERIOD) * LANE_STEP % LANE_PERIOD * lanes // LANE_PERIOD
    return torch.from_numpy(lane * (experts + 2) + 1)


# All layers share these two buffers, which therefore stay in the cache.
@cache
def prepared_lane_starts(lanes: int, experts: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return lane_starts(lanes, experts).to(device)


@cache
def prepared_ones(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones(LANE_PERIOD, dtype=torch.int32, device=device)
