"""Time counting and routing on a CUDA device, inside a graph, beside a kernel that does what vLLM's does.

python benchmarks/route_kernels.py
"""

import os
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from eplb.worker import resolve_device, start_layout
from eplb.worker.native import Router, Tally

EXPERTS, RANKS, TOP_K, LAYERS, REPLAYS = 256, 32, 8, 58, 20


@triton.jit
def hashed_replica(ids, out, replicas, holders, counts, real_tokens, rows, K: tl.constexpr, E: tl.constexpr):
    """A hash of the token picks the replica, and each row adds one to its slot's counter."""
    row = tl.program_id(0) * 256 + tl.arange(0, 256)
    expert = tl.load(ids + row, mask=row < rows, other=-1)
    known = (expert >= 0) & (expert < E)
    choice = ((row // K).to(tl.int64) * 0x9E3779B9 & 0xFFFFFFFF) % tl.load(replicas + expert, mask=known, other=1)
    slot = tl.load(holders + choice * E + expert, mask=known, other=-1)
    tl.store(out + row, slot, mask=row < rows)
    tl.atomic_add(counts + slot, 1, mask=known & (row // K < tl.load(real_tokens)))


def peer(layout, device):
    replicas = np.bincount(layout.ravel())
    holders = np.stack([np.resize(np.flatnonzero(layout == e), replicas.max()) for e in range(EXPERTS)], 1)
    tables = [torch.tensor(table, dtype=torch.int32, device=device) for table in (replicas, holders)]

    def route(ids, tally):
        out, grid = torch.empty_like(ids), (triton.cdiv(ids.numel(), 256),)
        hashed_replica[grid](ids, out, *tables, tally.counts, tally.valid, ids.numel(), TOP_K, EXPERTS)
        return out

    return route


def microseconds(call):
    graph, began, ended = torch.cuda.CUDAGraph(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.graph(graph):
        for _ in range(LAYERS):
            call()
    graph.replay()
    began.record()
    for _ in range(REPLAYS):
        graph.replay()
    ended.record()
    ended.synchronize()
    return began.elapsed_time(ended) * 1e3 / (REPLAYS * LAYERS)


def routes(layout, device):
    found = {"like vLLM": peer(layout, device)}
    for kernels in ("triton", "torch"):
        os.environ["EPLB_KERNELS"] = kernels
        for dispatch in ("static", "level"):
            router = Router(layout, EXPERTS, 0, "ag", device, dispatch)
            found[f"{dispatch}, {kernels}"] = partial(router.route, keep_padding=True, dtype=torch.int32)
    return found


def main():
    device, layout, rng = resolve_device("cuda"), start_layout(EXPERTS, RANKS), np.random.default_rng(0)
    ways, popularity = routes(layout, device), rng.lognormal(0, 0.7, EXPERTS)
    print(f"{torch.cuda.get_device_name(device)}: microseconds per layer\n{'tokens':>8}", *(f"{w:>15}" for w in ways))
    for tokens in (1, 128, 4096, 65536):
        wanted = rng.choice(EXPERTS, (tokens, TOP_K), p=popularity / popularity.sum())
        ids, counts = torch.tensor(wanted, dtype=torch.int32, device=device), torch.zeros(layout.size, device=device)
        tally = Tally(counts.int(), True, torch.tensor(tokens, dtype=torch.int32, device=device))
        for name, route in ways.items():
            assert np.array_equal(layout.ravel()[route(ids, tally).cpu()], wanted), name
        print(f"{tokens:8}", *(f"{microseconds(partial(route, ids, tally)):15.1f}" for route in ways.values()))


if __name__ == "__main__":
    main()
