"""Global ranks 1 and 2 form the expert-parallel group; rank 0 takes no part."""

import torch
import torch.distributed as dist
from thread_ranks import Engine
from torch import nn

from eplb import EplbError
from eplb.worker import attach
from eplb.worker.move import device_group


def serve(source, progress):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        try:
            attach(nn.Module(), group=group)
        except EplbError as error:
            return str(error)
    engine = Engine(group)
    with engine.attach(source=source) as balancer:
        engine.send(engine.plan(1))
        history = engine.serve_until(1)
        if source == "peer":
            # The route that accelerators take: a registered group, whose calls name global ranks.
            balancer._staging._group = device_group(balancer._membership, torch.device("cpu"))
        engine.send(engine.plan(2))
        return history + engine.serve_until(2)
