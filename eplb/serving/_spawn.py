"""Starting the ranks of `eplb run`, or joining those that torchrun started."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

from eplb.core import InvalidArgumentError, slots_per_rank
from eplb.scheduler import start_scheduler
from eplb.serving._config import BUILT_IN_EXPERTS, RunConfig
from eplb.serving._elastic import ElasticRanks
from eplb.serving._processes import RankProcesses

Progress = Callable[[dict[str, Any]], None]


def count_experts(model: str | None) -> set[int]:
    """The numbers of experts that its layers have."""
    if not model:
        return {BUILT_IN_EXPERTS}
    from eplb.integrations.transformers import empty_model, expert_counts

    return set(expert_counts(empty_model(model)).values())


def check_model(config: RunConfig) -> None:
    """Refuse what cannot work before any rank starts, and download the weights once rather than on each rank."""
    counts = count_experts(config.model)
    for experts in counts if config.ranks > 1 else ():
        slots_per_rank(experts, config.ranks, config.spare_slots)
    if config.model:
        from eplb.integrations.transformers import checkpoint_files

        if not config.prompts:
            raise InvalidArgumentError("--model needs --prompts FILE, with a prompt on each line.")
        checkpoint_files(config.model)


def rank_entry(config: dict[str, Any], scheduler: str | None, key: str | None, progress: Progress) -> dict[str, Any]:
    from eplb.serving.rank import serve

    return serve(RunConfig(**config), scheduler, key, progress)


def launch(config: RunConfig, key: str | None, progress: Progress) -> dict[str, Any]:
    """`key` is for `config.scheduler`; an embedded scheduler makes its own."""
    with ExitStack() as stack:
        ranks = ElasticRanks(config) if config.elastic else RankProcesses(config.ranks, config.device)
        stack.enter_context(ranks)
        address = config.scheduler
        if config.balance and not address:
            progress({"phase": "starting the scheduler (the first start compiles the planner)"})
            embedded = stack.enter_context(start_scheduler())
            address, key = embedded.address, embedded.auth_key
        progress({"phase": f"starting {config.ranks} ranks"})
        if isinstance(ranks, ElasticRanks):
            return ranks.run(address, key, progress)
        arguments = {"config": asdict(config), "scheduler": address, "key": key}
        return ranks.run(f"{__name__}:rank_entry", arguments, progress)[0]


def join_torchrun(config: RunConfig, key: str | None, progress: Progress) -> dict[str, Any]:
    from eplb.serving.rank import joined, serve
    from eplb.worker import Membership

    def embed() -> tuple[str, str] | None:
        if group.rank:
            return None
        one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(config.ranks)
        embedded = stack.enter_context(start_scheduler("127.0.0.1" if one_node else _address_towards_master()))
        return embedded.address, embedded.auth_key

    with joined(config.device, int(os.environ["RANK"]), config.ranks), ExitStack() as stack:
        address = config.scheduler
        if config.balance and not address:
            group = Membership(None, timeout=600)
            address, key = group.gather(group.together(embed))[0]
        return serve(config, address, key, progress)


def _address_towards_master() -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))  # picks a route; sends nothing
        return probe.getsockname()[0]
