"""What the runtime needs to know of one of vllm-ascend's workers. It routes and counts; its updator is replaced."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from eplb.core import InvalidArgumentError
from eplb.integrations.plugin import Releases, hook, lora_on_experts
from eplb.integrations.plugin.driver import Method, Model, Pass, Role, RuntimeSettings, methods, refuse
from eplb.integrations.plugin.tables import SlotEngine, replica_slots
from eplb.worker import Weights

ASCEND = Releases("vllm-ascend", ("0.23.0",))
SWITCH_ON = """Set DYNAMIC_EPLB=true and --additional-config '{"eplb_config": {"dynamic_eplb": true}}'"""
_LORA = "LoRA on the experts: the adapters would not move with them. Merge them into the model."
# The kernels read these by slot, but vllm-ascend's own list of an expert's tensors lacks them.
_UNLISTED = ("w13_bias", "w2_bias")


class AscendAdapter:
    """Made when the model runner exists, and no weights are loaded yet."""

    releases = ASCEND

    def __init__(self, worker: Any) -> None:
        self._worker, self._runner = worker, worker.model_runner
        self._phase: str | None = None

    def refusals(self, settings: RuntimeSettings) -> dict[str, object]:
        if not getattr(self._runner, "dynamic_eplb", False):
            return {f"vllm-ascend's routing tables off. {SWITCH_ON}, on model runner V1.": True}
        config = self._runner.ascend_config
        return {
            "expert_map_record_path. Use `eplb export` for the map.": config.eplb_config.expert_map_record_path,
            _LORA: lora_on_experts(self._worker.vllm_config),
            "mix_placement. Use EPLB_PLUGIN=1, the planner alone.": config.mix_placement,
            "EPLB_DISPATCH in vllm-ascend, which picks the replicas itself. Unset it.": settings.dispatch != "static",
        }

    def start_methods(self) -> Iterator[Method]:
        worker, runner, updator = self._worker, self._runner, self._runner.eplb_updator
        updator.shutdown()  # its planner's process
        for name in ("warm_up_eplb", "forward_before"):
            getattr(updator, name)  # under a new name, vllm-ascend's own mover would run beside ours
            setattr(updator, name, lambda: None)
        hook(runner, "update_eplb_heat_collection_status", after=self._note_phase)
        hook(worker, "compile_or_warm_up_model", before=lambda: runner.eplb_warmup())
        # vllm-ascend calls this once, before it measures the free memory and captures graphs.
        yield Method(Role.LOAD, updator, "warm_up_eplb")
        yield Method(Role.WARM_UP, worker, "compile_or_warm_up_model")

    def _note_phase(self, num_tokens_padded: int) -> None:
        # vllm-ascend's own test: more tokens than a full batch of decodes has.
        self._phase = "prefill" if num_tokens_padded > self._runner.eplb_pd_thresholds else "decode"

    def _describe(self, eplb_heat_collection_status: bool = True) -> Pass:
        """An idle rank's dummy pass counts too, since its slots get the other ranks' real tokens."""
        return Pass(eplb_heat_collection_status, self._phase)

    def serving_methods(self) -> Iterator[Method]:
        worker, runner = self._worker, self._runner
        refuse({_LORA: lora_on_experts(worker.vllm_config, worker.get_model())})
        yield Method(Role.PASS, runner.eplb_updator, "forward_before", self._describe)
        yield Method(Role.STEP, runner.eplb_updator, "forward_end", self._describe)
        yield Method(Role.UPDATE, worker, "finish_weight_update")
        yield from methods(Role.PARTIAL_UPDATE, worker, "start_weight_update", "update_weights")
        # Trainers' worker extensions call these directly, often once for each tensor.
        draft = getattr(runner.drafter, "model", None)
        for owner, name in ((worker.get_model(), "load_weights"), (draft, "load_weights"), (runner, "reload_weights")):
            yield from methods(Role.PARTIAL_UPDATE, owner, name) if hasattr(owner, name) else ()
        yield Method(Role.SLEEP, worker, "sleep", lambda level=1: level >= 2)
        yield Method(Role.SHUTDOWN, worker, "shutdown")

    @property
    def device(self) -> torch.device:
        return self._runner.eplb_updator.adaptor.moe_layers[0].log2phy.device

    def host_address(self) -> str:
        from vllm.utils.network_utils import get_ip

        return str(get_ip())

    def models(self, settings: RuntimeSettings, wake_cost: int) -> list[Model]:
        from vllm.distributed.parallel_state import get_pp_group

        updator, stages = self._runner.eplb_updator, get_pp_group()
        updator.adaptor.buffer_tensor_list.clear()  # a whole layer's experts, which only vllm-ascend's mover needs
        layer = getattr(updator.adaptor.moe_layers[0], "quant_method", updator.adaptor.moe_layers[0])
        engine = AscendEngine(updator.adaptor, self._runner.parallel_config.tensor_parallel_size)
        stage = stages.rank_in_group if stages.world_size > 1 else None
        return [Model(engine, updator.comm_group.device_group, type(layer).__name__, stage=stage)]


def _start_layout(expert_maps: np.ndarray, slots: int) -> np.ndarray:
    """`expert_maps` is `[layers, ranks, experts]`: the slot of each expert on each rank, or -1."""
    layout = np.full((*expert_maps.shape[:2], slots), -1)
    layer, rank, expert = np.nonzero(expert_maps >= 0)
    layout[layer, rank, expert_maps[layer, rank, expert]] = expert
    for layer_index, rank_index, _ in np.argwhere(layout < 0)[:1]:
        raise InvalidArgumentError(
            f"vllm-ascend's placement gives rank {rank_index} an expert twice in MoE layer {layer_index}, and it then "
            "routes to the wrong slots. Use fewer redundant experts, or make expert_map_path anew with `eplb plan`."
        )
    return layout


class AscendEngine(SlotEngine):
    """Each rank counts the tokens that arrive in its own slots, so the ranks' counts add up in every mode."""

    can_drain = True

    def __init__(self, adaptor: Any, tp_size: int) -> None:
        """`adaptor` is vllm-ascend's `VllmEplbAdaptor`. Call this before any graph is captured."""
        self._layers, self._tp_size = list(adaptor.moe_layers), tp_size
        # The tensors as they are now: a wake-up puts transposed views of the same memory into the layers.
        self._weights: list[dict[str, Any]] = [
            {name: getattr(layer, name) for name in _UNLISTED if getattr(layer, name, None) is not None}
            for layer in self._layers
        ]
        for key, part in adaptor.param_dict.items():
            index, _, name = key.partition(".")
            self._weights[int(index)][name] = part
        expert_maps = adaptor.get_global_expert_map().numpy()
        layout, device = _start_layout(expert_maps, adaptor.num_local_experts), self._layers[0].log2phy.device
        # The layers' counters become rows of one tensor, so that a step reads and clears all of them at once.
        with torch.inference_mode(False):
            self._counts = torch.zeros(len(layout), layout.shape[2], dtype=torch.int64, device=device)
        for layer, row in zip(self._layers, self._counts, strict=True):
            layer.moe_load, layer.multi_stage = row, False
        super().__init__(layout, expert_maps.shape[2], "a2a", adaptor.ep_rank, device)

    def weights(self, layer: int) -> Weights:
        return self._weights[layer]

    def slot_counts(self) -> torch.Tensor:
        return self._counts

    def tables(self, layout: np.ndarray, width: int) -> list[tuple[torch.Tensor, np.ndarray]]:
        # vllm-ascend's rule: a rank sends all its tokens for an expert to one replica, and the ranks take turns.
        slots, replicas = replica_slots(layout, self.num_experts, width)
        turn = sum(divmod(self.rank, self._tp_size)) + np.arange(self.num_experts) if self._tp_size > 1 else self.rank
        chosen = np.take_along_axis(slots, (turn % replicas)[..., None], axis=2)[..., 0]
        return [(layer.log2phy, row) for layer, row in zip(self._layers, chosen, strict=True)]
