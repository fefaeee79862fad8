"""eplb's own engine: the dispatcher, the collector and the expert-parallel layer."""

from eplb.worker.native._collector import ExpertLoadCollector, LayerCounters
from eplb.worker.native._dispatcher import DynamicDispatcher, start_layout
from eplb.worker.native._engine import NativeEngine, moe_layers, parse_module
from eplb.worker.native._layer import DISPATCHES, ExpertParallelLayer, reorder
from eplb.worker.native._layer_slots import LayerSlots

__all__ = [
    "DISPATCHES",
    "DynamicDispatcher",
    "ExpertLoadCollector",
    "ExpertParallelLayer",
    "LayerCounters",
    "LayerSlots",
    "NativeEngine",
    "moe_layers",
    "parse_module",
    "reorder",
    "start_layout",
]
