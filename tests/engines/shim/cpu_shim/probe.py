"""For the benchmark: what each rank really computed and how long each step took, whoever balances.

With SHIM_PROBE set to a folder, each rank writes a line of JSON for each step to a file there.
"""

import functools
import json
import os
import time

import torch

FOLDER = os.environ.get("SHIM_PROBE")


class Probe:
    def __init__(self):
        self.rows, self.seconds, self.layout, self.file = [], 0.0, None, None

    def timing(self, method, table_of=None):
        """Add `method`'s time to the step. With `table_of`, which gives the engine's layout, it also ends the step."""

        @functools.wraps(method)
        def timed(owner, *args, **kwargs):
            began = time.perf_counter()
            result = method(owner, *args, **kwargs)
            self.seconds += time.perf_counter() - began
            if table_of:
                self._end_step(table_of(owner))
            return result

        return timed if FOLDER else method

    def computed(self, local_ids):
        if FOLDER:
            self.rows.append(int((local_ids >= 0).sum()))

    def _end_step(self, table):
        moves, rank = 0, torch.distributed.get_rank()
        if table is not None:
            own = table.view(len(table), torch.distributed.get_world_size(), -1)[:, rank].tolist()
            moves = sum(len(set(new) - set(old)) for new, old in zip(own, self.layout or own, strict=True))
            self.layout = own
        self.file = self.file or open(f"{FOLDER}/rank-{rank}.jsonl", "w", buffering=1)  # noqa: SIM115
        print(json.dumps({"rows": self.rows, "seconds": self.seconds, "moves": moves}), file=self.file)
        self.rows, self.seconds = [], 0.0


probe = Probe()
