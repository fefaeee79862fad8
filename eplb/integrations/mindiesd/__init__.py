"""MindIE-SD's dynamic EPLB interface, over eplb's runtime and planner."""

from eplb.integrations.mindiesd._modules import DynamicDispatcher, ExpertLoadCollector
from eplb.integrations.mindiesd._pool import construct_expert_info_transfer_pool
from eplb.integrations.mindiesd._thread import expert_info_transfer_pool
from eplb.scheduler import run_scheduler
from eplb.wire import TaskPayload, TaskType
from eplb.worker import parse_module

__all__ = [
    "DynamicDispatcher",
    "ExpertLoadCollector",
    "TaskPayload",
    "TaskType",
    "construct_expert_info_transfer_pool",
    "expert_info_transfer_pool",
    "parse_module",
    "run_scheduler",
]
