"""Expert parallelism for transformers' MoE models, also across the processes that torchrun started."""

import atexit
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from eplb.cluster import group_options
from eplb.core import InvalidArgumentError, check_choice
from eplb.integrations.transformers._checkpoint import OwnRows, import_transformers, load_own_experts
from eplb.integrations.transformers._experts import cut, expert_counts, untie, use_common_interface, weighs_inputs
from eplb.integrations.transformers._layer import ParallelExperts, RunningPass
from eplb.integrations.transformers._lockstep import Lockstep, generate_in_lockstep
from eplb.wire import MODES
from eplb.worker import BACKENDS, DynamicDispatcher, device_api, rank_and_size, resolve_device, start_layout
from eplb.worker.native import DISPATCHES


def join_world(group: Any, device: str | torch.device) -> torch.device:
    """Start the process group if a launcher made several ranks and nobody has yet. Returns this rank's device.

    Without one, each process would be rank 0 of 1 and hold every expert.
    """
    ranks = os.environ.get("WORLD_SIZE", "1")
    if group is not None or dist.is_initialized() or ranks in ("", "0", "1"):
        return resolve_device(device)
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise InvalidArgumentError(
            f"WORLD_SIZE is {ranks}, but there is no process group, and without {' and '.join(missing)} none can be "
            "started. Use torchrun, call torch.distributed.init_process_group first, or unset WORLD_SIZE."
        )
    bare = str(device) in BACKENDS
    own = resolve_device(f"{device}:{os.environ.get('LOCAL_RANK', 0)}" if bare else device)
    if api := device_api(own):
        api.set_device(own)
    backend = BACKENDS[own.type]
    dist.init_process_group(backend, pg_options=group_options("dispatch", backend))
    atexit.register(_leave_world)
    return own


def _leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _shard(model: nn.Module, counts: dict[str, int], group: Any, spare_slots: int) -> dict[str, OwnRows]:
    """Cut the experts down to this rank's slots; returns what is left of each tensor."""
    rank, ranks = rank_and_size(group)
    # All layouts first, so that a refusal leaves the model whole.
    kept = {name: OwnRows(n, start_layout(n, ranks, spare_slots)[rank].tolist()) for name, n in counts.items()}
    return {f"{name}.{part}": rows for name, rows in kept.items() for part in cut(model.get_submodule(name), rows.own)}


def _wrap(
    model: nn.Module, counts: dict[str, int], group: Any, spare_slots: int, mode: str, dispatch: str, skip_padding: bool
) -> None:
    rank, ranks = rank_and_size(group)
    # Heads call the base model, and users may call it directly.
    base = getattr(model, "base_model", model)
    running = RunningPass(base)
    untie([model.get_submodule(name) for name in counts])
    for name, count in counts.items():
        module = model.get_submodule(name)
        use_common_interface(model.get_submodule(name.rpartition(".")[0]), module)
        layout = start_layout(count, ranks, spare_slots)
        # On a device, a replica that gets a few tokens costs more to read than it saves.
        wakes = "auto" if dispatch == "split" and next(module.parameters()).device.type != "cpu" else 0
        layer = ParallelExperts(
            module,
            DynamicDispatcher(module, layout, num_experts=count, rank=rank, mode=mode, wake_cost=wakes),
            group=group,
            dispatch=dispatch,
            running=running,
            skip_padding=skip_padding,
            weighs_inputs=weighs_inputs(module),
        )
        model.set_submodule(name, layer)
    # An idle pass stands in only for a pass that runs all layers, as each of a causal model's does.
    if isinstance(model, import_transformers().GenerationMixin) and not model.config.is_encoder_decoder:
        generate_in_lockstep(model, Lockstep(model, base, layer, running))


def parallelize(
    model: nn.Module,
    *,
    group: Any = None,
    spare_slots: int = 1,
    mode: str = "a2a",
    dispatch: str = "split",
    skip_padding: bool = False,
    device: str | torch.device | None = None,
) -> nn.Module:
    """Make a loaded model expert-parallel over `group`, in place: this rank keeps only its own slots.

    Padding, as told by a 2-D `attention_mask`, is never counted. With `skip_padding` it is not computed either,
    which changes the logits at padded positions only. `device` moves the model once it has been cut.
    Under torchrun, the process group is started if there is none yet.
    """
    check_choice("mode", mode, MODES)
    check_choice("dispatch", dispatch, DISPATCHES)
    counts = expert_counts(model)
    target = join_world(group, next(model.parameters()).device if device is None else device)
    _shard(model, counts, group, spare_slots)
    _wrap(model.to(None if device is None else target), counts, group, spare_slots, mode, dispatch, skip_padding)
    return model


def load(
    name: str,
    *,
    group: Any = None,
    spare_slots: int = 1,
    mode: str = "a2a",
    dispatch: str = "split",
    skip_padding: bool = False,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | str = "auto",
) -> nn.Module:
    """Like `parallelize`, for a language model on the hub or in a folder, reading only this rank's experts."""
    check_choice("mode", mode, MODES)
    check_choice("dispatch", dispatch, DISPATCHES)
    target = join_world(group, device)
    counts: dict[str, int] = {}

    def shrink(model: nn.Module) -> dict[str, OwnRows]:
        counts.update(expert_counts(model))
        return _shard(model, counts, group, spare_slots)

    model = load_own_experts(name, dtype, target, shrink)
    _wrap(model.to(target), counts, group, spare_slots, mode, dispatch, skip_padding)
    return model
