"""Private: the small engine behind `eplb run`."""

from eplb.serving._config import RunConfig, spare_slots_to_lose_a_rank
from eplb.serving._display import show_summary, showing_progress
from eplb.serving._processes import RankProcesses
from eplb.serving._prompts import read_prompts
from eplb.serving._ray import RayRanks, launch_on_ray
from eplb.serving._spawn import check_model, count_experts, join_torchrun, launch

__all__ = [
    "RankProcesses",
    "RayRanks",
    "RunConfig",
    "check_model",
    "count_experts",
    "join_torchrun",
    "launch",
    "launch_on_ray",
    "read_prompts",
    "show_summary",
    "showing_progress",
    "spare_slots_to_lose_a_rank",
]
