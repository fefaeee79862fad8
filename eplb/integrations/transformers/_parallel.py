"""Expert parallelism for transformers' MoE models, with no code per model."""

import inspect
from typing import Any

import torch
from torch import nn

from eplb.core import InvalidArgumentError, check_choice
from eplb.integrations.transformers._checkpoint import load_own_experts
from eplb.wire import MODES
from eplb.worker import DynamicDispatcher, ExpertParallelLayer, resolve_device, start_layout
from eplb.worker.agree import rank_and_size
from eplb.worker.native import DISPATCHES


class _Padding:
    """The attention mask of the forward pass that is running."""

    def __init__(self, model: nn.Module) -> None:
        self._mask: torch.Tensor | None = None
        # Heads call the base model, and users may call it directly.
        base = getattr(model, "base_model", model)
        self._names = list(inspect.signature(base.forward).parameters)
        base.register_forward_pre_hook(self._enter, with_kwargs=True)
        base.register_forward_hook(self._leave, always_call=True)

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {**dict(zip(self._names, args, strict=False)), **kwargs}
        mask, cache = given.get("attention_mask"), given.get("cache", given.get("past_key_values"))
        self._mask = None
        if isinstance(mask, torch.Tensor) and mask.dim() == 2:
            # The mask also covers the cached tokens and, with a static cache, those still to come.
            self._mask = mask[:, 0 if cache is None else int(cache.get_seq_length()) :]

    def _leave(self, *_: object) -> None:
        self._mask = None

    def valid(self, tokens: int) -> torch.Tensor | None:
        mask = self._mask
        if mask is None or not tokens or tokens % len(mask) or tokens > mask.numel():
            return None
        return mask[:, : tokens // len(mask)].flatten()


class _ParallelExperts(ExpertParallelLayer):
    """Stands where a block's `experts` stood, and keeps that module as the kernel for this rank's slots."""

    def __init__(self, *args: Any, padding: _Padding, skip_padding: bool, **options: Any) -> None:
        super().__init__(*args, **options)
        self._padding, self._skip_padding = padding, skip_padding

    @torch.compiler.disable
    def forward(self, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        valid = self._padding.valid(len(hidden))
        if self._skip_padding:
            return super().forward(hidden, ids, weights, valid)
        return self._serve(hidden, ids, weights, valid)


def experts_modules(model: nn.Module) -> dict[str, Any]:
    if any(isinstance(module, ExpertParallelLayer) for module in model.modules()):
        raise InvalidArgumentError("the model is already expert-parallel.")
    found = {
        name: module
        for name, module in model.named_modules()
        if hasattr(module, "is_transposed") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
    }
    if not found:
        raise InvalidArgumentError(
            f"{type(model).__name__} has no MoE layers that eplb can shard. It needs transformers' stacked experts, "
            "as in granitemoe, qwen3_moe, mixtral, olmoe, deepseek_v3 and gpt_oss without MXFP4."
        )
    if any(getattr(module, "_is_expert_parallel", False) for module in found.values()):
        raise InvalidArgumentError("the model uses transformers' own expert parallelism. Load it without that.")
    return found


def _cut(module: Any, own: list[int]) -> None:
    """Keep only the rows `own` of every per-expert tensor."""
    experts = len(module.down_proj)
    for part in module.modules():
        for name, tensor in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
            if tensor.shape[:1] == (experts,):
                rows = torch.stack([tensor.detach()[expert] for expert in own])
                setattr(part, name, nn.Parameter(rows, False) if isinstance(tensor, nn.Parameter) else rows)
    module.num_experts = len(own)


def _shard(model: nn.Module, group: Any, spare_slots: int) -> dict[str, int]:
    """Cut the experts down to this rank's slots; returns how many each layer had."""
    rank, ranks = rank_and_size(group)
    modules = experts_modules(model)
    counts = {name: len(module.down_proj) for name, module in modules.items()}
    layouts = {name: start_layout(count, ranks, spare_slots) for name, count in counts.items()}
    for name, module in modules.items():
        _cut(module, layouts[name][rank].tolist())
    return counts


def _wrap(
    model: nn.Module, counts: dict[str, int], group: Any, spare_slots: int, mode: str, dispatch: str, skip_padding: bool
) -> None:
    rank, ranks = rank_and_size(group)
    padding = _Padding(model)
    for name, count in counts.items():
        module = model.get_submodule(name)
        layout = start_layout(count, ranks, spare_slots)
        dispatcher = DynamicDispatcher(module, layout, num_experts=count, rank=rank, mode=mode)
        layer = _ParallelExperts(
            module, dispatcher, group=group, dispatch=dispatch, padding=padding, skip_padding=skip_padding
        )
        model.set_submodule(name, layer)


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
    """
    check_choice("mode", mode, MODES)
    check_choice("dispatch", dispatch, DISPATCHES)
    target = None if device is None else resolve_device(device)
    counts = _shard(model, group, spare_slots)
    _wrap(model.to(target), counts, group, spare_slots, mode, dispatch, skip_padding)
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
    """Like `parallelize`, for a causal language model on the hub or in a folder, reading only this rank's experts."""
    check_choice("mode", mode, MODES)
    check_choice("dispatch", dispatch, DISPATCHES)
    target = resolve_device(device)
    rank, ranks = rank_and_size(group)
    counts: dict[str, int] = {}

    def shrink(model: nn.Module) -> tuple[int, list[int]]:
        counts.update(_shard(model, group, spare_slots))
        experts = max(counts.values())
        return experts, start_layout(experts, ranks, spare_slots)[rank].tolist()

    model = load_own_experts(name, dtype, shrink)
    _wrap(model.to(target), counts, group, spare_slots, mode, dispatch, skip_padding)
    return model
