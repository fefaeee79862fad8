"""Real rank processes that serve until killed, compare each step with the unsharded model, and break on order."""

import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from scheduler_kit import KEY, eventually

from eplb.serving._processes import RankProcesses

RANKS, EXPERTS, HIDDEN, TOKENS, INTERVAL = 3, 10, 16, 96, 8


def serve(address, orders, progress):
    """On a rank. A file in `orders` named FAULT-RANK makes that fault last for as long as it exists."""
    import torch
    import torch.distributed as dist

    from eplb.serving.rank._toy import Experts, largest_error
    from eplb.worker import attach

    rank = dist.get_rank()
    whole = Experts.random(EXPERTS, HIDDEN, HIDDEN, torch.Generator().manual_seed(0))
    layer = whole.parallel(rank, RANKS, 1, "a2a", "static")
    noise = torch.Generator().manual_seed(1 + rank)

    def ordered(fault):
        return (Path(orders) / f"{fault}-{rank}").exists()

    def before(target, name, trouble):
        original = getattr(target, name)
        setattr(target, name, lambda *args: (trouble(), original(*args))[1])

    def copy():
        if ordered("failed-copy"):
            raise OSError("the copy engine is on fire")

    def advance():
        while ordered("stuck-thread"):
            time.sleep(0.01)
        if ordered("dead-thread"):
            raise SystemExit("thread killed")

    worst, step = 0.0, 0
    with attach(layer, address, auth_key=KEY, interval=INTERVAL, vote_every=2) as balancer, torch.inference_mode():
        before(balancer._staging, "stage", copy)
        before(balancer._migration, "advance", advance)
        while True:
            # The hot experts change every eight windows, so there is always another plan to make.
            topic = torch.Generator().manual_seed(step // (8 * INTERVAL))
            scores = 2 * torch.randn(EXPERTS, generator=topic) + torch.randn(TOKENS, EXPERTS, generator=noise)
            weights, ids = scores.softmax(-1).topk(2)
            hidden = torch.randn(TOKENS, HIDDEN, generator=noise)
            worst = max(worst, largest_error(layer(hidden, ids, weights), whole(hidden, ids, weights)))
            balancer.step()
            step += 1
            progress(balancer.status() | {"pid": os.getpid(), "error": worst})
            time.sleep(0.03 if ordered("slow") else 0.002)


class ServingRanks:
    """In the test: starts the ranks, and checks all that they say."""

    def __init__(self, address, orders):
        self._orders = orders
        self.ranks = {}
        self.ended = None
        self._layouts, self._diverged = {}, []
        self._stack = ExitStack()
        processes = self._stack.enter_context(RankProcesses(RANKS, "cpu"))
        threading.Thread(target=self._run, args=(processes, address), daemon=True).start()

    def _run(self, processes, address):
        try:
            processes.run("fault_ranks:serve", {"address": address, "orders": str(self._orders)}, self._hear)
        except Exception as error:
            self.ended = error

    def _hear(self, status):
        if self._layouts.setdefault(status["steps"], status["layout_id"]) != status["layout_id"]:
            self._diverged.append(status)
        self.ranks[status["rank"]] = status

    def least(self, name):
        assert not self.ended and not self._diverged
        assert all(status["error"] <= 1e-4 for status in list(self.ranks.values()))
        return min(self.ranks[rank][name] if rank in self.ranks else 0 for rank in range(RANKS))

    def keep_serving(self, steps=3 * INTERVAL):
        goal = self.least("steps") + steps
        eventually(lambda: self.least("steps") >= goal, 200)

    def keep_balancing(self):
        """Two more plans, since one may have been under way."""
        goal = self.least("plans_committed") + 2
        eventually(lambda: self.least("plans_committed") >= goal, 200)

    def keep_their_layout(self):
        self.keep_serving()
        version = self.least("version")
        self.keep_serving(10 * INTERVAL)
        assert {status["version"] for status in self.ranks.values()} == {version}

    def order(self, fault, rank):
        """Returns the call that ends the fault."""
        (path := self._orders / f"{fault}-{rank}").touch()
        return path.unlink

    def close(self):
        self._stack.close()
