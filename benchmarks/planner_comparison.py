"""Replay a trace through our planner and the published ones, scoring each plan on the window after it.

python benchmarks/planner_comparison.py
python benchmarks/planner_comparison.py my-trace.npz --shapes 32x9 64x5 --window 100 --planners eplb vllm
"""

import argparse
import statistics
import time
from importlib.resources import files
from itertools import pairwise

import numpy as np
from peer_planners import PEERS

import eplb
from eplb.core import arrivals, contiguous_layout, mean_over_peak


def replay(plan, windows, layout):
    """Yields each plan's balance on the next window, that with `eplb.split`, its moves per layer and its time."""
    for seen, unseen in pairwise(windows):
        started = time.perf_counter()
        answer = plan(seen, layout)
        seconds = time.perf_counter() - started
        new = np.asarray(answer, np.int64).reshape(layout.shape)
        shared = mean_over_peak(np.array([eplb.split(np.rint(step), new).sum(-1) for step in unseen]))
        ordered = np.sort(new)  # a second copy on one rank is no move
        moved = arrivals(layout, ordered) & (np.diff(ordered, prepend=-1) > 0)
        yield eplb.balance(unseen, new), shared, moved.sum() / len(new), seconds
        layout = new


def make(name, ranks, slots, groups):
    if name == "eplb":
        planner = eplb.Planner(ranks, slots, groups=groups)
        return lambda load, live: planner.plan(load, live).layout
    return (lambda load, live: live) if name == "none" else PEERS[name](ranks)


def main():
    names = ["none", *PEERS, "eplb"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", nargs="?", default=str(files("eplb.advisor") / "data" / "granite.npz"))
    parser.add_argument("--shapes", nargs="+", default=["4x8", "8x5", "16x3"], help="ranks x slots per rank")
    parser.add_argument("--window", type=int, default=9, help="steps between plans")
    parser.add_argument("--groups", type=int, default=1, help="the router's expert groups")
    parser.add_argument("--planners", nargs="+", default=names, choices=names)
    args = parser.parse_args()

    trace = eplb.formats.read_load(args.trace).astype(float)
    trace = trace[:, trace.any((0, 2))]
    windows = [trace[end - args.window : end] for end in range(args.window, len(trace) + 1, args.window)]
    if len(windows) < 2:
        parser.error(f"the trace has {len(trace)} steps, too few for two windows of {args.window}")
    print("| ranks x slots | planner | balance | with `split` | moves per layer | ms per plan |")
    print("|---|---|---|---|---|---|")
    for shape in args.shapes:
        ranks, slots = map(int, shape.split("x"))
        start = contiguous_layout(*trace.shape[1:], ranks, slots)
        for name in args.planners:
            make(name, ranks, slots, args.groups)(windows[0], start)  # compiles
            even, shared, moved, seconds = zip(
                *replay(make(name, ranks, slots, args.groups), windows, start), strict=True
            )
            scores = f"{np.mean(even):.3f} | {np.mean(shared):.3f} | {np.mean(moved):.1f}"
            print(f"| {ranks} x {slots} | {name} | {scores} | {statistics.median(seconds) * 1e3:.1f} |", flush=True)


if __name__ == "__main__":
    main()
