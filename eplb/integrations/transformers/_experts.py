"""Finding a transformers model's experts, and cutting them down to one rank's."""

import re
from functools import partial
from typing import Any

import torch
from torch import nn

from eplb.core import InvalidArgumentError
from eplb.worker import ExpertParallelLayer

# All other models share one interface: `experts(hidden, ids, weights)` on tensors `[experts, ...]`.
_LLAMA4, _DBRX = "Llama4TextExperts", "DbrxExperts"
# These run only in passes that have a picture or a sound, which the other ranks' passes may lack. They stay whole.
_NOT_IN_EVERY_PASS = re.compile(r"vision|visual|audio")


def _holds_experts(module: nn.Module) -> bool:
    common = hasattr(module, "is_transposed") and getattr(getattr(module, "down_proj", None), "ndim", 0) == 3
    return common or type(module).__name__ in (_LLAMA4, _DBRX)


def experts_modules(model: nn.Module) -> dict[str, Any]:
    if any(isinstance(module, ExpertParallelLayer) for module in model.modules()):
        raise InvalidArgumentError("the model is already expert-parallel.")
    found = {
        name: module
        for name, module in model.named_modules()
        if _holds_experts(module) and not _NOT_IN_EVERY_PASS.search(name)
    }
    if not found:
        raise InvalidArgumentError(
            f"{type(model).__name__} has no MoE layers that eplb can shard. It needs transformers' stacked experts, "
            "unquantised or in FP8. docs/transformers.md names the architectures that lack them."
        )
    if any(getattr(module, "_is_expert_parallel", False) for module in found.values()):
        raise InvalidArgumentError("the model uses transformers' own expert parallelism. Load it without that.")
    return found


def _count(module: Any) -> int:
    return len(module.down_proj) if hasattr(module, "down_proj") else module.num_experts


def expert_counts(model: nn.Module) -> dict[str, int]:
    """The number of experts in each module that holds some."""
    return {name: _count(module) for name, module in experts_modules(model).items()}


def cut(module: Any, own: list[int]) -> list[str]:
    """Keep only the rows `own` of every per-expert tensor, and return those tensors' names."""
    experts, names = _count(module), []
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        stacked = tensor.detach()
        if type(module).__name__ == _DBRX:  # its experts' matrices lie end to end, and it views them as a stack
            stacked = stacked.unflatten(0, (experts, -1))
        if stacked.shape[:1] == (experts,):
            rows = torch.stack([stacked[expert] for expert in own])
            path, _, leaf = name.rpartition(".")
            kept = nn.Parameter(rows, False) if isinstance(tensor, nn.Parameter) else rows
            setattr(module.get_submodule(path), leaf, kept)
            names.append(name)
    module.num_experts = len(own)
    return names


def untie(modules: list[nn.Module]) -> None:
    """Give layers that share their experts a copy each, or a move in one would overwrite the other's."""
    seen = set()
    for part in (part for module in modules for part in module.modules()):
        for name, parameter in list(part.named_parameters(recurse=False)):
            if parameter.data_ptr() in seen:
                setattr(part, name, nn.Parameter(parameter.detach().clone(), False))
            seen.add(parameter.data_ptr())


def weighs_inputs(module: nn.Module) -> bool:
    """Whether the router's weight scales what goes into an expert, rather than what comes out."""
    return type(module).__name__ == _LLAMA4


def use_common_interface(block: Any, module: Any) -> None:
    """Make `block` call `block.experts(hidden, ids, weights)`, and `module` answer such a call for its slots."""
    if hasattr(block, "kernel_layer_name"):
        # A hub kernel for the whole block would read the experts' weights itself, and know nothing of slots.
        vars(block).pop("forward", None)
    if type(module).__name__ == _LLAMA4:
        block.forward, module.forward = partial(_llama4_block, block), partial(_llama4_experts, module)
    elif type(module).__name__ == _DBRX:
        module.register_forward_hook(_as_rows)


def _as_rows(module: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.flatten(0, -2)


def _llama4_block(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Llama 4's own block gives every token to every expert, scaled to zero for those that were not chosen."""
    hidden = hidden.reshape(-1, hidden.shape[-1])
    scores, logits = block.router(hidden)
    ids = logits.topk(block.top_k, dim=1).indices
    return block.shared_expert(hidden) + block.experts(hidden, ids, scores.gather(1, ids)), logits


def _llama4_experts(module: Any, rows: torch.Tensor, slots: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    output = torch.empty_like(rows)
    for slot in slots.unique().tolist():  # host sync
        mine = slots[:, 0] == slot
        gate, up = (rows[mine] @ module.gate_up_proj[slot]).chunk(2, dim=-1)
        output[mine] = (up * module.act_fn(gate)) @ module.down_proj[slot]
    return output * weights
