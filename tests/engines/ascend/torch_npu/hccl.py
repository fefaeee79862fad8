"""HCCL's groups as gloo's. A collective first waits for its stream, and then runs on the tensors' memory."""

import functools
import types
from importlib import import_module

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from torch_npu.tensors import with_host_tensors

_COLLECTIVES = (
    *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"),
    *("broadcast", "gather", "send", "recv", "isend", "irecv"),
)
group_named, _even_all_gather = distributed_c10d._resolve_process_group, dist.all_gather


def _on_gloo(make, place):
    @functools.wraps(make)
    def made(*args, **kwargs):
        kwargs = {name: value for name, value in kwargs.items() if name not in ("pg_options", "device_id")}
        if len(args) > place:
            return make(*args[:place], "gloo", *args[place + 1 :], **kwargs)
        return make(*args, **kwargs | {"backend": "gloo"})

    return made


@with_host_tensors
def _all_gather(parts, own, group=None, async_op=False):
    """Unlike gloo's, HCCL's takes parts of different sizes."""
    if async_op or len({part.shape for part in parts}) == 1:
        return _even_all_gather(parts, own, group, async_op)
    parts[dist.get_rank(group)].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _barrier(group=None, **_):
    (group or dist.group.WORLD)._get_backend("cpu").barrier().wait()


def install():
    import_module("torch_npu._C._distributed_c10d").ProcessGroupHCCL = types.SimpleNamespace(
        Options=types.SimpleNamespace
    )
    replacements = {name: with_host_tensors(getattr(dist, name)) for name in _COLLECTIVES}
    replacements |= {"init_process_group": _on_gloo(dist.init_process_group, 0), "barrier": _barrier}
    replacements |= {"new_group": _on_gloo(dist.new_group, 2), "all_gather": _all_gather}
    for module in (dist, distributed_c10d):
        vars(module).update(replacements)
    dist.is_backend_available = dist.is_hccl_available = lambda *_: True
    backend_of = dist.ProcessGroup._get_backend

    def named(group, device):
        if str(device).startswith("npu"):
            return types.SimpleNamespace(
                get_hccl_comm_name=lambda *_, **__: group.group_name, supports_coalescing=False
            )
        return backend_of(group, torch.device(device))

    dist.ProcessGroup._get_backend = named
