"""What balancing costs a rank: per step, per moved byte and in memory. Each beside its floor."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import nn

from eplb.bench._cores import pin
from eplb.bench._launches import count_launches
from eplb.core import TransferError
from eplb.planner import share_out, split_layer
from eplb.scheduler import get_manager_client
from eplb.wire import parse_address
from eplb.worker import (
    Device,
    DynamicDispatcher,
    ExpertLoadCollector,
    Health,
    Membership,
    Migration,
    MoveOptions,
    Staging,
    attach,
    copy_bytes,
    device_api,
    start_layout,
)
from eplb.worker.native import NativeEngine, Router, reorder

_STEPS_PER_ROUND = 64  # one window at the default interval, so that each round pays for one report
_SPLIT_RANKS = 32
_BATCH_SIZES = 16
_EXPERT_BYTES = 3 * 7168 * 2048  # DeepSeek-V3's, in float8
_STAGED_LAYERS, _STAGED_SLOTS = 5, 2


def _layers(count: int, experts: int, spare_slots: int, values: int, device: torch.device, mode: str = "a2a") -> Any:
    layout = start_layout(experts, dist.get_world_size(), spare_slots)
    layers: Any = nn.ModuleList(nn.Module() for _ in range(count))
    for layer in layers:
        weights = {"weight": torch.ones(layout.shape[1], values, device=device)}
        layer.dispatcher = DynamicDispatcher(weights, layout, num_experts=experts, rank=dist.get_rank(), mode=mode)
        layer.expert_load_collector = ExpertLoadCollector(experts, device)
    return layers


def _seconds(action: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    api = device_api(device)
    dist.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        action()
    if api:
        api.synchronize(device)
    return (time.perf_counter() - began) / repeats


def _batches(ids: list[torch.Tensor], tokens: int) -> list[tuple[list[torch.Tensor], torch.Tensor]]:
    """Each layer's ids, and a mask. Sizes run from half to one and a half of `tokens`; the last eighth is padding."""
    sizes = np.random.default_rng(0).permutation(np.linspace(tokens / 2, len(ids[0]), _BATCH_SIZES)).round()
    return [
        ([layer[:size] for layer in ids], torch.arange(size, device=ids[0].device) < size - size // 8)
        for size in sizes.clip(1).astype(int).tolist()
    ]


def _hot_path(
    ids: list[torch.Tensor], tokens: int, experts: int, rounds: int, mode: str, scheduler: str, key: str
) -> dict[str, Any]:
    device, batches = ids[0].device, _batches(ids, tokens)
    layers = _layers(len(ids), experts, experts // 16, 1, device, mode)
    ours = [(layer.expert_load_collector, layer.dispatcher) for layer in layers]
    bare = [(i.new_zeros(experts), torch.arange(experts, device=device)) for i in ids]
    for_floor, for_ours = cycle([(batch, torch.ones_like(batch[0]).flatten()) for batch, _ in batches]), cycle(batches)

    def floor() -> None:
        batch, ones = next(for_floor)
        for (counts, table), expert_ids in zip(bare, batch, strict=True):
            counts.scatter_add_(0, expert_ids.view(-1), ones)
            table.take(expert_ids)

    def step() -> None:
        batch, valid = next(for_ours)
        for (collector, dispatcher), expert_ids in zip(ours, batch, strict=True):
            dispatcher.route(expert_ids, valid, collector=collector)
        balancer.step()

    def step_in_two_calls() -> None:
        batch, valid = next(for_ours)
        for (collector, dispatcher), expert_ids in zip(ours, batch, strict=True):
            collector.collect(expert_ids, valid)
            dispatcher.route(expert_ids)
        balancer.step()

    with attach(layers, scheduler, auth_key=key, job="overhead", interval=_STEPS_PER_ROUND) as balancer:
        # Reports are still made and sent. Planning is not a rank's cost, but here it would take a rank's core.
        manager = get_manager_client(parse_address(scheduler), key)
        manager.control("pause", job="overhead")
        manager.close()
        # Half a window more, so that each report is made in the middle of the time that is measured.
        for _ in range(_STEPS_PER_ROUND + _STEPS_PER_ROUND // 2):
            step()
        actions = floor, step, step_in_two_calls
        timings = np.array([[_seconds(action, device, _STEPS_PER_ROUND) for action in actions] for _ in range(rounds)])
        if not balancer.status()["connected"] or balancer.status()["state"] != "running":
            raise TransferError(f"the balancer did not run to the end: {balancer.status()['last_error']}")
    floor_us, ours_us, two_calls_us = np.median(timings, 0) / len(ids) * 1e6
    _, ratio, two_calls_ratio = np.median(timings / timings[:, :1], 0)
    (collector, dispatcher), (batch, valid) = ours[0], batches[0]
    return {
        "floor_us": floor_us,
        "ours_us": ours_us,
        "ratio_to_floor": ratio,
        "two_calls_us": two_calls_us,
        "two_calls_ratio_to_floor": two_calls_ratio,
        "kernels": dispatcher.state.router.kernels,
        "launches": count_launches(partial(dispatcher.route, batch[0], valid, collector=collector), device),
    }


def _level(ids: list[torch.Tensor], experts: int, rounds: int, mode: str) -> dict[str, Any]:
    device = ids[0].device
    router = Router(start_layout(experts, min(_SPLIT_RANKS, experts // 2)), experts, 0, mode, device, "level")
    tally = ExpertLoadCollector(experts, device).state.tally(torch.ones(len(ids[0]), dtype=torch.bool, device=device))
    launches = count_launches(partial(router.route, ids[0], tally), device)
    seconds = median(_seconds(lambda: [router.route(i, tally) for i in ids], device) for _ in range(rounds))
    return {"level_us": seconds / len(ids) * 1e6, "level_launches": launches}


def _split(ids: list[torch.Tensor], experts: int, rounds: int) -> dict[str, Any]:
    """What the split adds to the layer, as one of many ranks that have this rank's kind of traffic."""
    ranks = min(_SPLIT_RANKS, experts // 2)
    layout, rng = start_layout(experts, ranks), np.random.default_rng(0)
    own = [i.flatten().bincount(minlength=experts).cpu().numpy() for i in ids]
    counts = [np.vstack([mine, rng.poisson(mine, (ranks - 1, experts))]) for mine in own]
    totals = [count.sum(0) for count in counts]
    orders = [i.flatten().argsort() for i in ids]  # the layer sorts its rows with or without the split

    def solve() -> None:
        for total in totals:
            split_layer(total, layout)

    def solve_and_assign() -> None:
        for order, count in zip(orders, counts, strict=True):
            reorder(order, share_out(count, layout, 0)[1])

    solve_and_assign()
    solver, whole = (
        median(_seconds(action, ids[0].device) for _ in range(rounds)) / len(ids) * 1e6
        for action in (solve, solve_and_assign)
    )
    return {"split_us": whole, "split_solver_us": solver, "split_ranks": ranks}


def _plain_copy(target: torch.Tensor, source: torch.Tensor) -> None:
    """An expert at a time: memcpy on the host, and from pinned memory to a device."""
    for part, expert in zip(target.chunk(_STAGED_SLOTS), source.chunk(_STAGED_SLOTS), strict=True):
        copy_bytes(part, expert)


def _overlap(transfer: Callable[[], object], device: torch.device) -> float:
    """The share of a transfer's time that disappears behind compute of twice its length."""
    matrix = torch.ones(2048, 2048, device=device)
    matrix @ matrix
    alone = _seconds(transfer, device)
    products = 1 + int(2 * alone / _seconds(lambda: matrix @ matrix, device, 4))

    def compute() -> None:
        for _ in range(products):
            matrix @ matrix

    def both() -> None:
        with ThreadPoolExecutor(1) as daemon:
            moving = daemon.submit(transfer)
            compute()
            moving.result()

    return 1 - (_seconds(both, device) - _seconds(compute, device)) / alone


def _staging(device: torch.device) -> dict[str, Any]:
    """Bring experts from another rank's slots into the pool, beside a copy from warm memory."""
    rank, ranks, process = dist.get_rank(), dist.get_world_size(), psutil.Process()
    experts = _STAGED_SLOTS * ranks
    layers = _layers(_STAGED_LAYERS, experts, 0, _EXPERT_BYTES // 4, device)
    start = np.stack([layer.dispatcher.layout for layer in layers])
    size = _STAGED_SLOTS * _EXPERT_BYTES

    def private_bytes() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def stage(*chosen: int) -> None:
        for layer in chosen:
            plan = start.copy()
            plan[layer] = np.roll(start[layer], 1, axis=0)
            migration = Migration(start, experts, rank, staging, wake=lambda: None)
            migration.propose(0, plan)
            migration.advance()
            membership.gather(None)  # as the meeting that starts the exchange
            if migration.freeze(*(offer := migration.offer(0))):
                migration.settle(offer[1], 0)
            migration.advance()

    before = private_bytes()
    membership, options = Membership(None, timeout=120), MoveOptions(staging_bytes=size + 4096)
    staging = Staging(NativeEngine(layers, rank, ranks), Device(device), options, Health())
    staging.link(membership)
    grown = private_bytes() - before
    sources = [Device(device).pinned((size,), torch.uint8) for _ in layers]
    target = torch.zeros(size, dtype=torch.uint8, device=device)
    timings = [
        [_seconds(action, device) for action in (partial(_plain_copy, target, source), *[partial(stage, layer)] * 2)]
        for layer, source in enumerate(sources)
    ]
    overlap = _overlap(partial(stage, *range(len(layers))), device)
    copy, first, again = (size / median(column) / 1e9 for column in zip(*timings, strict=True))
    return {
        "copy_gb_per_s": copy,
        "staging_gb_per_s": first,
        "staging_to_copy": first / copy,
        "restaging_to_copy": again / copy,
        "transfer_hidden": overlap,
        "store_bytes": _STAGED_LAYERS * experts * _EXPERT_BYTES,
        "pool_bytes": staging.pool_bytes,
        "private_bytes_added": grown,
    }


@torch.inference_mode()
def measure(
    layers: int,
    experts: int,
    tokens: int,
    top_k: int,
    rounds: int,
    mode: str,
    kind: str,
    scheduler: str,
    key: str,
    progress: Any,
) -> dict[str, Any]:
    """One rank's part."""
    pin(dist.get_rank(), dist.get_world_size())
    device, generator = Device.shared(kind, dist.get_rank()).torch, torch.Generator().manual_seed(dist.get_rank())
    popularity = torch.randn(layers, 1, experts, generator=generator).mul(0.7).exp().expand(-1, tokens * 3 // 2, -1)
    ids = [torch.multinomial(layer, top_k, generator=generator).to(device) for layer in popularity]
    result, mean_batch = _hot_path(ids, tokens, experts, rounds, mode, scheduler, key), [i[:tokens] for i in ids]
    result |= _level(mean_batch, experts, rounds, mode) | _split(mean_batch, experts, rounds)
    return result | (_staging(device) if dist.get_world_size() > 1 else {})
