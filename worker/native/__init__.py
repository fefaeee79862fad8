"""eplb's own engine: the dispatcher, the collector and the expert-parallel layer."""

from eplb.worker.native._call import Tally
from eplb.worker.native._collector import ExpertLoadCollector, LayerCounters
from eplb.worker.native._dispatcher import DynamicDispatcher, start_layout
from eplb.worker.native._engine import NativeEngine, moe_layers, parse_module
from eplb.worker.native._kernels import triton_fault
from eplb.worker.native._layer import DISPATCHES, ExpertParallelLayer, reorder
from eplb.worker.native._layer_slots import LayerSlots
from eplb.worker.native._router import Router
from eplb.worker.native._wake import agreed_wake_cost, measure_wake_cost

__all__ = [
    "DISPATCHES",
    "DynamicDispatcher",
    "ExpertLoadCollector",
    "ExpertParallelLayer",
    "LayerCounters",
    "LayerSlots",
    "NativeEngine",
    "Router",
    "Tally",
    "agreed_wake_cost",
    "measure_wake_cost",
    "moe_layers",
    "parse_module",
    "reorder",
    "start_layout",
    "triton_fault",
]
