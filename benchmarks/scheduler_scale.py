"""How long the scheduler takes from a window's last report until every rank has the plan, beyond the planner's time.

    python benchmarks/scheduler_scale.py --ranks 32 80 160 320

The clients are light: real connections and full-size reports, but threads of one process and no model.
"""

import argparse
import json
import queue
import statistics
import threading
import time
from dataclasses import replace

import numpy as np
import psutil

from eplb.core._layout import contiguous_layout, slots_per_rank
from eplb.scheduler import start_scheduler
from eplb.wire._client import ScheduleManager
from eplb.wire._messages import WindowReport, encode, preencode


def measure(ranks: int, layers: int, experts: int, rounds: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    layout = contiguous_layout(layers, experts, ranks, slots_per_rank(experts, ranks, 1))
    # 128 tokens with top-8 on each rank in each step, and 8 of a window's 64 steps as samples.
    rates = rng.dirichlet(np.full(experts, 2.0), layers) * 128 * 8
    samples, total = rng.poisson(rates, (8, layers, experts)).astype("u2"), rng.poisson(64 * rates).astype("u2")
    none = np.zeros(0, np.int64)
    counts = {"steps": 64, "end": 64, "total": total, "samples": samples, "sample_steps": np.arange(0, 64, 8)}
    counts |= {
        "step_tokens": np.full(64, rates.sum()),
        "step_phases": np.zeros(64, "u1"),
        "rare": none,
        "rare_steps": none,
    }
    arrivals: queue.SimpleQueue[float] = queue.SimpleQueue()

    def receive(instructions):
        for _ in range(rounds + 1):
            instructions.get()
            arrivals.put(time.perf_counter())

    rows = []
    with start_scheduler() as scheduler:
        process, manager = psutil.Process(scheduler.pid), ScheduleManager(scheduler.address, scheduler.auth_key)
        uploads = [manager.get_upload_queues(rank) for rank in range(ranks)]
        for rank in range(ranks):
            threading.Thread(target=receive, args=(manager.get_instruction_queues(rank),), daemon=True).start()
        for window in range(rounds + 1):
            # A new version with the old layout, so that every round needs a whole plan.
            report = WindowReport(rank=0, instance=1, window=window, layout=layout, version=window, **counts)
            # Real ranks encode at the same time on their own cores.
            messages = [preencode(replace(report, rank=rank)) for rank in range(ranks)]
            began = time.perf_counter()
            for upload, message in zip(uploads, messages, strict=True):
                last_report = time.perf_counter()
                upload.put(message)
            ended = max(arrivals.get(timeout=120) for _ in range(ranks))
            planner = scheduler.status()["jobs"]["default"]["planner_seconds"]
            rows.append((ended - last_report - planner, ended - began - planner, planner))
        memory = process.memory_info().rss
        manager.close()
    beyond, whole, planner = (1000 * statistics.median(column) for column in zip(*rows[1:], strict=True))
    return {
        "ranks": ranks,
        "last_report_to_plan_ms": beyond,
        "worst_ms": 1000 * max(row[0] for row in rows[1:]),
        "first_report_to_plan_ms": whole,
        "per_rank_ms": whole / ranks,
        "planner_ms": planner,
        "report_kB": len(encode(report)) / 1000,
        "scheduler_MB": memory / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[32, 80, 160, 320])
    parser.add_argument("--layers", type=int, default=58)
    parser.add_argument("--experts", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    rows = [measure(ranks, args.layers, args.experts, args.rounds) for ranks in args.ranks]
    if args.json:
        print(json.dumps({"rows": rows}))
        return
    print(f"Medians of {args.rounds} rounds. Only planner_ms includes the planner's time.")
    for name in rows[0]:
        print(f"{name:24}", *(f"{row[name]:9.{0 if name == 'ranks' else 1}f}" for row in rows))


if __name__ == "__main__":
    main()
