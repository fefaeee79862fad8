"""MindIE-SD's dynamic EPLB interface, over eplb's runtime and planner."""

from eplb.integrations.mindiesd._modules import DynamicDispatcher, ExpertLoadCollector
from eplb.integrations.mindiesd._pool import construct_expert_info_transfer_pool
from eplb.scheduler import run_scheduler

__all__ = ["DynamicDispatcher", "ExpertLoadCollector", "construct_expert_info_transfer_pool", "run_scheduler"]
