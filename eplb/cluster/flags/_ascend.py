"""vllm-ascend's checks of its `eplb_config`, which are in ascend_config.py."""

import difflib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from eplb.cluster.flags._command import CommandLine

VERSION = "vllm-ascend 0.23.0"
FLAG = "--additional-config"
_STAGES = ("all", "prefill", "decode")
# The keys inside eplb_config, with the values that each takes.
CONFIG_KEYS: dict[str, Any] = {
    "dynamic_eplb": (True, False),
    "expert_heat_collection_interval": range(1, 1 << 31),
    "algorithm_execution_interval": range(1 << 31),
    "num_redundant_experts": range(1 << 31),
    "eplb_policy_type": range(4),
    "expert_map_path": None,
    "expert_map_record_path": None,
    "eplb_heat_collection_stage": _STAGES,
    "load_collection_phase": _STAGES,  # of its development branch
}
_OUTDATED_KEYS = {
    "num_iterations_eplb_update": "expert_heat_collection_interval",
    "num_wait_worker_iterations": "algorithm_execution_interval",
    "init_redundancy_expert": "num_redundant_experts",
    "gate_eplb": None,
}


def eplb_config(command: CommandLine) -> dict[str, Any]:
    inner = (command.json(FLAG) or {}).get("eplb_config")
    return inner if isinstance(inner, dict) else {}


def switch(command: CommandLine) -> str | None:
    """The key that turns its balancer on, if any does."""
    inner = eplb_config(command)
    if inner.get("dynamic_eplb") is True:
        return "dynamic_eplb"
    return "expert_map_record_path" if inner.get("expert_map_record_path") is not None else None


def configs_differ(leader: CommandLine, other: CommandLine) -> bool:
    configs = [command.json(FLAG) or {} for command in (leader, other)]
    # A misplaced key has its own warning, which names the node at fault.
    in_place = not any(key in config for config in configs for key in CONFIG_KEYS)
    return in_place and configs[0].get("eplb_config") != configs[1].get("eplb_config")


def mistakes(command: CommandLine, env: Mapping[str, str]) -> Iterator[str]:
    config = command.json(FLAG)
    if not config:
        return
    if not isinstance(config.get("eplb_config", {}), dict):
        yield f"eplb_config in {FLAG} is not a JSON object."
        return
    inner = eplb_config(command)
    yield from _keys(config, inner)
    for name in ("expert_map_path", "expert_map_record_path"):
        if (path := inner.get(name)) is not None and not str(path).endswith(".json") and "$" not in str(path):
            yield f"eplb_config.{name} must name a .json file."
    if key := switch(command):
        if env.get("DYNAMIC_EPLB", "").lower() not in ("true", "1") and env.get("EXPERT_MAP_RECORD") != "true":
            variable = "DYNAMIC_EPLB" if key == "dynamic_eplb" else "EXPERT_MAP_RECORD"
            yield f"{key} also needs {variable}: true in envs."
        if not command.expert_parallel:
            yield f"{key} needs --enable-expert-parallel."
        elif command.engine == "vllm" and "--config" not in command.flags:
            if command.product("tensor", "prefill-context", "data") == 1:
                yield f"{key} needs several ranks. Raise --tensor-parallel-size or --data-parallel-size."
            if command.has("--enable-eplb"):
                yield f"--enable-eplb is vLLM's own balancer, which is refused on an NPU. {key} is enough."
    elif inner.get("num_redundant_experts") and not inner.get("expert_map_path") and "dynamic_eplb" not in config:
        yield "eplb_config.num_redundant_experts does nothing without dynamic_eplb."


def _keys(config: dict[str, Any], inner: dict[str, Any]) -> Iterator[str]:
    if outdated := [key for key in _OUTDATED_KEYS if key in config or key in inner]:
        changes = (f"{key} ({f'now {_OUTDATED_KEYS[key]}' if _OUTDATED_KEYS[key] else 'removed'})" for key in outdated)
        yield f"outdated EPLB keys: {', '.join(changes)}. Today's vllm-ascend reads the new names, in eplb_config."
    if misplaced := [key for key in CONFIG_KEYS if key in config]:
        yield (
            f"misplaced EPLB keys: {', '.join(misplaced)} outside eplb_config, where today's vllm-ascend does not "
            f'read them. Move them into "eplb_config": {{...}} in {FLAG}.'
        )
    for key, value in list(inner.items())[:32]:
        allowed = CONFIG_KEYS.get(key)
        if key not in CONFIG_KEYS and key not in _OUTDATED_KEYS:
            near = difflib.get_close_matches(key[:80], CONFIG_KEYS, 1)
            yield f"eplb_config has the unknown key {key}.{f' Is it meant to be {near[0]}?' if near else ''}"
        elif allowed and (type(value) is not type(allowed[0]) or value not in allowed):
            yield f"eplb_config.{key} cannot be {json.dumps(value):.40}."
