"""Global ranks 1 and 2 form the expert-parallel group; rank 0 takes no part."""

import torch.distributed as dist
from thread_ranks import Engine
from torch import nn

from eplb import EplbError
from eplb.worker import attach


def serve(source, progress):
    group = dist.new_group([1, 2])
    transfers = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        try:
            attach(nn.Module(), group=group)
        except EplbError as error:
            return str(error)
    engine = Engine(group)
    history = []
    for seed, transfer_group in enumerate([None, transfers if source == "peer" else None]):
        with engine.attach(source=source, transfer_group=transfer_group):
            engine.send(engine.plan(seed))
            history += engine.serve_until(1)
    return history
