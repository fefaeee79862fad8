"""Attach two CPU ranks whose experts exceed this machine's memory, at the defaults. Report the time and the memory.

    python benchmarks/attach_large.py

The shape is DeepSeek-V3's in FP8. The weights are never written, so they are never resident.
"""

import argparse
import mmap
import os
import tempfile
import time

import psutil
import torch
import torch.distributed as dist
import torch.multiprocessing

from eplb.core import contiguous_layout
from eplb.worker import Engine, attach

LAYERS, EXPERTS, RANKS, HIDDEN, WIDTH = 58, 256, 2, 7168, 2048
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


def unwritten(*shape):
    memory = mmap.mmap(-1, torch.Size(shape).numel(), mmap.MAP_PRIVATE | _NO_RESERVE)
    return torch.frombuffer(memory, dtype=torch.float8_e4m3fn).view(shape)


class Large(Engine):
    num_experts, mode = EXPERTS, "a2a"

    def __init__(self, spare_slots):
        slots = EXPERTS // RANKS + spare_slots
        self.start_layout = contiguous_layout(LAYERS, EXPERTS, RANKS, slots)
        self.layers = [
            {"w13": unwritten(slots, 2 * WIDTH, HIDDEN), "w2": unwritten(slots, HIDDEN, WIDTH)} for _ in range(LAYERS)
        ]

    def weights(self, layer):
        return self.layers[layer]

    def regroup(self, group, layout):
        """So that `attach` would keep a host copy if one fitted."""


def rank_main(rank, meeting, spare_slots):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    engine, process = Large(spare_slots), psutil.Process()
    dist.barrier()
    before, began = process.memory_info().rss, time.perf_counter()
    with attach(engine) as balancer:
        seconds, pool = time.perf_counter() - began, balancer.status()["staging_bytes"]
        beyond = process.memory_info().rss - before - pool
        held = sum(part.nbytes for layer in engine.layers for part in layer.values())
        print(
            f"rank {rank}, {spare_slots} spare slots: {held / 1e9:.0f} GB of experts attached in {seconds:.2f} s, with "
            f"a staging pool of {pool / 2**20:.0f} MiB and {beyond / 2**20:.0f} MiB beyond it",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--spare-slots", type=int, nargs="+", default=[0, 1], help="on each rank; each adds a run")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    print(f"this machine has {psutil.virtual_memory().total / 1e9:.0f} GB")
    for spare in parser.parse_args().spare_slots:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(rank_main, (f"{folder}/meeting", spare), RANKS)
