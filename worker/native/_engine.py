"""A model whose MoE layers have eplb's own dispatcher and collector, as an engine."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from eplb.core import InvalidArgumentError, TransferError

from .._balancer import Balancer
from .._engine import Engine, Weights
from .._membership import Membership, rank_and_size
from ._collector import ExpertLoadCollector, counter_runs
from ._dispatcher import DynamicDispatcher
from ._layer import ExpertParallelLayer
from ._wake import agreed_wake_cost, measure_wake_cost, time_experts


def moe_layers(module: nn.Module) -> dict[str, Any]:
    return {
        name: layer
        for name, layer in module.named_modules()
        if hasattr(layer, "dispatcher") and hasattr(layer, "expert_load_collector")
    }


def parse_module(module: nn.Module) -> tuple[list[DynamicDispatcher], list[ExpertLoadCollector]]:
    """The `dispatcher` and the `expert_load_collector` of each submodule that has both, in layer order."""
    layers = moe_layers(module).values()
    return [layer.dispatcher for layer in layers], [layer.expert_load_collector for layer in layers]


def _check_layers(layers: dict[str, Any], rank: int, ranks: int) -> None:
    if not layers:
        raise InvalidArgumentError(
            "the model has no MoE layers: no submodule has both a `dispatcher` and an `expert_load_collector`. "
            "For a transformers model, call eplb.integrations.transformers.parallelize first."
        )
    shapes: set[str] = set()
    seen: set[int] = set()
    for name, layer in layers.items():
        dispatcher, collector = layer.dispatcher, layer.expert_load_collector
        if not isinstance(dispatcher, DynamicDispatcher) or not isinstance(collector, ExpertLoadCollector):
            raise InvalidArgumentError(f"layer {name!r} needs eplb's DynamicDispatcher and ExpertLoadCollector.")
        state, counts = dispatcher.state, collector.state.counts
        if (balancer := state.balancer()) and not balancer.health.closed:
            raise InvalidArgumentError(f"layer {name!r} is already attached. Close its balancer first.")
        if seen & {id(dispatcher), id(collector)}:
            raise InvalidArgumentError(f"layer {name!r} shares its dispatcher or collector. Give each layer its own.")
        seen |= {id(dispatcher), id(collector)}
        if (state.rank, len(state.layout)) != (rank, ranks):
            raise InvalidArgumentError(
                f"layer {name!r} was made for rank {state.rank} of {len(state.layout)}, but this is rank "
                f"{rank} of {ranks}. Initialise torch.distributed and pass the expert-parallel `group`."
            )
        places = state.check_weights(), state.table.device, counts.device
        if len(set(places)) > 1 or len(counts) != state.num_experts:
            raise InvalidArgumentError(
                f"layer {name!r} has {state.num_experts} experts on {places[0]}, its table on {places[1]} and "
                f"{len(counts)} counters on {places[2]}. Build all of them alike, on the final device."
            )
        shapes.add(f"{state.num_experts} experts, {state.mode}, {places[0]}")
    if len(shapes) > 1:
        raise InvalidArgumentError(
            f"the MoE layers differ: {'; '.join(sorted(shapes))}. Attach each kind on its own, as a job of its own."
        )


class NativeEngine(Engine):
    can_drain = True

    def __init__(self, model: nn.Module, rank: int, ranks: int) -> None:
        self._layers = moe_layers(model)
        _check_layers(self._layers, rank, ranks)
        self._slots = [layer.dispatcher.state for layer in self._layers.values()]
        self._counters = [layer.expert_load_collector.state for layer in self._layers.values()]
        self._runs = [(layers, bins, bins[:, 1:-1]) for layers, bins in counter_runs(self._counters)]
        self.num_experts, self.mode = self._slots[0].num_experts, self._slots[0].mode
        self.dispatch = "split" if all(slots.rule == "split" for slots in self._slots) else "even"
        self.wake_cost = 0.0
        self._own_wake_cost: int | None = None
        self._read_slots()

    def _read_slots(self) -> None:
        layouts = [slots.layout for slots in self._slots]
        self.start_layout = np.full((len(layouts), *np.max([layout.shape for layout in layouts], axis=0)), -1)
        for padded, layout in zip(self.start_layout, layouts, strict=True):
            padded[:, : layout.shape[1]] = layout
        with torch.inference_mode(False):
            self._spare_tables = [slots.table.clone() for slots in self._slots]

    def agree_on_dispatch(self, membership: Membership) -> None:
        """All ranks call it together. In all-gather mode, ranks that chose replicas differently would lose tokens."""
        asked = [f"{slots.dispatch}, {slots.rule}, wake_cost {slots.wake_cost}" for slots in self._slots]
        membership.check_same({f"the dispatch of layer {layer}": text for layer, text in enumerate(asked)})
        if automatic := [slots for slots in self._slots if slots.wake_cost == "auto"]:
            cost = agreed_wake_cost(membership, self._measure_wake_cost)
            for slots in automatic:
                slots.router.wake_cost = cost
                slots.show(slots.layout, slots.router.table_for(slots.layout))
        self.wake_cost = float(np.mean([slots.router.wake_cost for slots in self._slots]))

    def _measure_wake_cost(self) -> int:
        """Only once, so that a regroup is not held up."""
        if self._own_wake_cost is None:
            timed = time_experts([layer for layer in self._layers.values() if isinstance(layer, ExpertParallelLayer)])
            self._own_wake_cost = measure_wake_cost(self._slots[0].table.device) if timed is None else timed
        return self._own_wake_cost

    def passes(self) -> int | None:
        """The forward passes so far, if the layers exchange something in each. A graph's replays would go unseen."""
        layers = list(self._layers.values())
        return layers[0].passes if all(isinstance(layer, ExpertParallelLayer) for layer in layers) else None

    def regroup(self, group: Any, layout: np.ndarray) -> None:
        """Serve in `group`, with `layout`, which the slots already hold. Call `agree_on_dispatch` next."""
        rank, _ = rank_and_size(group)
        for index, (layer, slots) in enumerate(zip(self._layers.values(), self._slots, strict=True)):
            slots.regroup(self._without_padding(layout, index), rank)
            layer.dispatcher.rank = rank
            if isinstance(layer, ExpertParallelLayer):
                layer.join(group)
        self._read_slots()
        # The last pass may have died half way.
        self.take_counts(None)
        self.take_timings()

    def _without_padding(self, layout: np.ndarray, layer: int) -> np.ndarray:
        width = self._slots[layer].layout.shape[1]
        if (layout[layer, :, width:] >= 0).any():
            raise InvalidArgumentError(f"the layout fills more than the {width} slots that layer {layer} has.")
        return np.array(layout[layer, :, :width], np.int64, order="C")

    def on_attach(self, balancer: Balancer) -> None:
        """From now on a reload or another attach asks its health first."""
        for slots in self._slots:
            slots.balancer = weakref.ref(balancer)

    def weights(self, layer: int) -> Weights:
        return self._slots[layer].weights

    def take_counts(self, into: torch.Tensor | None) -> None:
        for layers, bins, counts in self._runs:
            if into is not None:
                into[layers].add_(counts)
            bins.zero_()

    def prepare(self, layout: np.ndarray, layers: Sequence[int]) -> dict[int, np.ndarray]:
        tables = {layer: self._without_padding(layout, layer) for layer in layers}
        for layer, held in tables.items():
            self._spare_tables[layer].copy_(self._slots[layer].router.table_for(held))
        return tables

    def install(self, tables: dict[int, np.ndarray]) -> None:
        for layer, layout in tables.items():
            self._slots[layer].show(layout, self._spare_tables[layer])

    def take_timings(self) -> tuple[int, float]:
        rows, seconds = zip(*(counters.take_timings() for counters in self._counters), strict=True)
        return sum(rows), sum(seconds)

    def restore(self) -> None:
        self._slots[0].router.restore()  # all layers share those buffers

    def self_test_outputs(self, probe: Callable[[], object]) -> dict[str, torch.Tensor]:
        """Each MoE layer's first output while `probe` runs, in the order of the calls."""
        outputs: dict[str, torch.Tensor] = {}

        def keeper(name: str) -> Callable[..., None]:
            def keep(module: nn.Module, inputs: Any, output: Any) -> None:
                first = output[0] if isinstance(output, tuple | list) else output
                outputs.setdefault(name, first.detach().to("cpu", copy=True))

            return keep

        hooks = [layer.register_forward_hook(keeper(name)) for name, layer in self._layers.items()]
        try:
            probe()
        finally:
            for hook in hooks:
                hook.remove()
        if missed := [name for name in self._layers if name not in outputs]:
            raise TransferError(f"the self-test's function never called the layer {missed[0]!r}. Run the whole model.")
        return {f"layer {name!r}": output for name, output in outputs.items()}
