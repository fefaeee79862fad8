"""The ways in which trainers hand new weights to an engine. This runs inside the engine's ranks.

`Extension` is a worker extension for vLLM, and the functions after it are custom weight loaders for SGLang.
"""

import torch
from safetensors.torch import load_file

_PARTS = {"w13_weight": {"gate_proj": "w1", "up_proj": "w3"}, "w2_weight": {"down_proj": "w2"}}


def _buckets(path, size=50):
    tensors = list(load_file(f"{path}/model.safetensors").items())
    return [tensors[start : start + size] for start in range(0, len(tensors), size)]


def _expert_parameters(model):
    """Each with its module, its own name and its layer's number."""
    for path, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if name in _PARTS:
                yield module, name, int(path.split(".")[2]), parameter


def _as_placed(model, saved, table, rank):
    """The new contents of each parameter, in the order that the engine's live table shows."""
    for module, name, layer, parameter in _expert_parameters(model):
        held, stem = table[layer].view(-1, len(parameter))[rank].tolist(), f"model.layers.{layer}.mlp.experts"
        rows = [torch.cat([saved[f"{stem}.{expert}.{part}.weight"] for part in _PARTS[name]]) for expert in held]
        yield module, name, parameter, torch.stack(rows)


def _write(how, placed):
    for module, name, parameter, new in placed:
        if how == "in place":
            parameter.data.copy_(new)
        elif how == "past torch":  # as a kernel or a network card writes
            parameter.detach().numpy()[:] = new.numpy()
        elif how == "new storage":
            parameter.data = new
        else:
            replacement = torch.nn.Parameter(new, requires_grad=False)
            vars(replacement).update(vars(parameter))
            setattr(module, name, replacement)


class Extension:
    def trainer_update(self, how, path):
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader import reload, utils

        model, runner = self.model_runner.model, self.model_runner
        with set_current_vllm_config(self.vllm_config):
            if how == "runner":
                runner.reload_weights(weights_iterator=iter(_buckets(path, 10**6)[0]))
            elif how == "buckets":
                for bucket in _buckets(path):
                    model.load_weights(bucket)
                utils.process_weights_after_loading(model, self.model_config, torch.device("cpu"))
            elif how == "each tensor":
                for bucket in _buckets(path, 1):
                    model.load_weights(weights=bucket)
            elif how == "layerwise":
                reload.initialize_layerwise_reload(model)
                for bucket in _buckets(path):
                    model.load_weights(bucket)
                reload.finalize_layerwise_reload(model, self.model_config)
            elif how == "inner module":
                [tensors] = _buckets(path, 10**6)
                model.model.load_weights((name[6:], each) for name, each in tensors if ".experts." in name)
            elif how == "parameter's loader":
                self._load_by_parameter(load_file(f"{path}/model.safetensors"))
            else:
                table = next(iter(runner.eplb_state.model_states.values())).physical_to_logical_map
                rank = next(_expert_parameters(model))[0].moe_config.ep_rank
                _write(how, _as_placed(model, load_file(f"{path}/model.safetensors"), table, rank))

    def _load_by_parameter(self, saved):
        for module, name, layer, parameter in _expert_parameters(self.model_runner.model):
            experts = sum(key.startswith(f"model.layers.{layer}.") and "down_proj" in key for key in saved)
            for slot in range(module.global_num_experts):
                for part, shard in _PARTS[name].items():
                    tensor = saved[f"model.layers.{layer}.mlp.experts.{slot % experts}.{part}.weight"]
                    parameter.weight_loader(parameter, tensor, name, shard_id=shard, expert_id=slot)


def _in_sglang(how):
    def load(model, tensors):
        from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

        table = get_global_expert_location_metadata().physical_to_logical_map
        _write(how, _as_placed(model, dict(tensors), table, next(_expert_parameters(model))[0].moe_ep_rank))

    return load


in_place, past_torch, new_storage, new_parameters = map(
    _in_sglang, ("in place", "past torch", "new storage", "new parameters")
)
