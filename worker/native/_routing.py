"""Even shares for replicas with one lookup: each routed row has a fixed lane, and each lane a slot per expert."""

from functools import cache

import numpy as np
import torch

# Batches up to this many routed rows use buffers that all layers share, and that therefore stay in the cache.
ROWS_PREPARED = 2**16


def routing_table(layout: np.ndarray, experts: int, rank: int, mode: str) -> torch.Tensor:
    """`[1 + lanes, experts]` of global slots. Each replica gets an equal run of its expert's lanes.

    The first row is no lane: it is where the padding id -1 of the first lane points.
    """
    if mode == "a2a":
        # The ranks' lanes interleave, so a dozen each are enough, and the tables stay in the cache.
        lanes, sources, turn = 12, len(layout), rank
    else:
        # Ranks with different tables would compute a token twice, or not at all. 60 divides by 1 to 6 replicas.
        lanes, sources, turn = 60 * -(-len(layout) // 30), 1, 0
    by_expert = np.argsort(layout, axis=None, kind="stable")
    replicas = np.bincount(layout.ravel(), minlength=experts)
    first = np.cumsum(replicas) - replicas
    table = np.tile(by_expert[first], (1 + lanes, 1))
    shared = np.flatnonzero(replicas > 1)
    # Each rank and expert starts elsewhere, or batches of one token would all go to the first replica.
    place = ((np.arange(lanes) + turn * lanes // sources) % lanes * sources + turn)[:, None]
    chosen = (place * replicas[shared] // (lanes * sources) + shared) % replicas[shared]
    table[1:, shared] = by_expert[first[shared] + chosen]
    return torch.from_numpy(table)


def lane_starts(rows: int, lanes: int, experts: int, device: torch.device) -> torch.Tensor:
    """Where each row's lane starts in the flattened table."""
    # Golden-ratio steps fill the lanes evenly, also for tokens that come with a period.
    return (1 + torch.arange(rows, device=device) * 0x9E3779B9 % 2**32 * lanes // 2**32) * experts


@cache
def prepared_lane_starts(lanes: int, experts: int, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return lane_starts(ROWS_PREPARED, lanes, experts, device)


@cache
def prepared_ones(device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones(ROWS_PREPARED, dtype=torch.int64, device=device)
