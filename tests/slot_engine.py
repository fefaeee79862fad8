"""An engine with tables and counters of its own. Expert e's weights all equal e, so a slot says what it holds."""

import numpy as np
import torch

from eplb.core import contiguous_layout
from eplb.worker import Engine, TaskPayload, TaskType, attach


class SlotEngine(Engine):
    num_experts, mode = 6, "ag"

    def __init__(self, group, layout=None, per_slot=False):
        self.group, self.rank = group, group.rank()
        self.start_layout = contiguous_layout(2, 6, group.size(), 4) if layout is None else np.array(layout)
        self.table = torch.tensor(self.start_layout)
        self.slots = self.table[:, self.rank, :, None].repeat(1, 1, 5).float()
        self.counts, self.per_slot = torch.zeros_like(self.table).flatten(1), per_slot

    def weights(self, layer):
        return {"w": list(self.slots[layer]) if self.per_slot else self.slots[layer]}

    def take_counts(self, into):
        if into is not None:
            into.scatter_add_(1, self.table.flatten(1), self.counts.to(into.dtype))
        self.counts.zero_()

    def prepare(self, layout, layers):
        return torch.tensor(layout)

    def install(self, tables):
        self.table.copy_(tables)

    def attach(self, **options):
        self.balancer = attach(self, group=self.group, **{"vote_every": 1, "timeout": 60, **options})
        return self.balancer

    def check(self):
        assert torch.equal(self.slots, self.table[:, self.rank, :, None].expand_as(self.slots).float())

    def move_to(self, layout):
        status = self.balancer.status()
        data = {"layout": layout, "base_version": status["version"]}
        self.balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data=data))
        while self.balancer.status()["plans_committed"] == status["plans_committed"]:
            self.counts += 1
            self.balancer.step()
            self.check()
