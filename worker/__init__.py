"""What runs inside a rank."""

from eplb.wire import TaskPayload, TaskType
from eplb.worker._attach import attach, job_and_tls as job_and_tls
from eplb.worker._balancer import Balancer
from eplb.worker._daemon import TASK_DISPATCHER
from eplb.worker._device import (
    BACKENDS as BACKENDS,
    Device as Device,
    device_api as device_api,
    resolve_device as resolve_device,
)
from eplb.worker._engine import Engine, Weights as Weights
from eplb.worker._link import connect_to_schedule_manager
from eplb.worker._queues import check_rank as check_rank, construct_expert_info_transfer_pool, expert_info_transfer_pool
from eplb.worker.native import DynamicDispatcher, ExpertLoadCollector, ExpertParallelLayer, parse_module, start_layout

# Public. The other names above are for eplb's own packages.
__all__ = [
    "TASK_DISPATCHER",
    "Balancer",
    "DynamicDispatcher",
    "Engine",
    "ExpertLoadCollector",
    "ExpertParallelLayer",
    "TaskPayload",
    "TaskType",
    "attach",
    "connect_to_schedule_manager",
    "construct_expert_info_transfer_pool",
    "expert_info_transfer_pool",
    "parse_module",
    "start_layout",
]
