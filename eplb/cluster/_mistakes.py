"""Mistakes that a valid cluster file can still hold, which would otherwise show after minutes of loading a model."""

import difflib
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from eplb.cluster._deployment import EngineServer, Program, Rollout
from eplb.cluster._file import DECODER, NO_ROLE, PREFILLER

_STAGES = ("all", "prefill", "decode")
# vllm-ascend's keys inside eplb_config, with the values that each takes.
_EPLB_KEYS: dict[str, Any] = {
    "dynamic_eplb": (True, False),
    "expert_heat_collection_interval": range(1, 1 << 31),
    "algorithm_execution_interval": range(1 << 31),
    "num_redundant_experts": range(1 << 31),
    "eplb_policy_type": range(4),
    "expert_map_path": None,
    "expert_map_record_path": None,
    "eplb_heat_collection_stage": _STAGES,
    "load_collection_phase": _STAGES,
}
_OUTDATED_KEYS = {
    "num_iterations_eplb_update": "expert_heat_collection_interval",
    "num_wait_worker_iterations": "algorithm_execution_interval",
    "init_redundancy_expert": "num_redundant_experts",
    "gate_eplb": None,
}
_JSON_FLAGS = ("--additional-config", "--kv-transfer-config", "--speculative-config", "--eplb-config")
_SAME_IN_AN_INSTANCE = (
    *("--data-parallel-size", "--tensor-parallel-size", "--pipeline-parallel-size", "--nnodes"),
    *("--data-parallel-rpc-port", "--master-port"),
)
_KV_ROLES = {PREFILLER: ("prefill", "kv_producer"), DECODER: ("decode", "kv_consumer")}


def find_mistakes(deployment: Rollout) -> list[str]:
    found = list(deployment.cluster.warnings)
    for node in deployment.cluster.roles.get(NO_ROLE, []):
        found.append(f"node {node}: disaggregated_prefill gives it no role, so the proxy sends it nothing.")
    for server in deployment.servers:
        causes = (*_command(server), *_eplb_keys(server), *_kv_transfer(server, deployment))
        found += [*_variables(server), *(_at(server, cause) for cause in causes)]
    for instance in deployment.instances:
        found += _instance(instance, deployment)
    found += [*_devices(deployment), *_ports(deployment)]
    # The ranks of a node share one template, and so its mistakes.
    return list(dict.fromkeys(found))


def _at(server: EngineServer, cause: str, path: str | None = None) -> str:
    return f"node {server.program.node} ({path or server.template.words_path}): {cause}"


def _variables(server: EngineServer) -> Iterator[str]:
    for unknown in server.unknown:
        effect = "it becomes empty" if unknown.emptied else "the node will not start without it"
        yield _at(server, f"unknown variable ${unknown.name}; {effect}. Define it in envs or export it.", unknown.path)
    for name in server.overridden:
        yield _at(server, f"the launcher sets {name}, so this value is ignored.", server.template.env[name].path)


def _command(server: EngineServer) -> Iterator[str]:
    words = server.template.words
    if re.match(r"\w+=", words[0]) or any(re.fullmatch(r"&&?|\|\|?|;|#|\d?>>?(&\d|/\S+)?|<", word) for word in words):
        yield "it holds shell syntax, but runs without a shell. Put variables in envs, and the rest in a script."
    for flag in _JSON_FLAGS:
        if flag in server.command.flags and _json(server, flag) is None and not server.unknown:
            yield f"{flag} is not a JSON object. Check its quotes, commas and braces."
    if server.program.host != server.program.env["LOCAL_IP"]:
        yield "--host is loopback, so no other node can reach this server. Use 0.0.0.0 or $LOCAL_IP."


def _json(server: EngineServer, flag: str) -> dict[str, Any] | None:
    try:
        value = json.loads(server.command.flags.get(flag, "{}"))
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _eplb_keys(server: EngineServer) -> Iterator[str]:
    config = _json(server, "--additional-config") or {}
    inner = config.get("eplb_config", {})
    if not isinstance(inner, dict):
        yield "eplb_config in --additional-config is not a JSON object."
        return
    if outdated := [key for key in _OUTDATED_KEYS if key in config or key in inner]:
        changes = (f"{key} ({f'now {_OUTDATED_KEYS[key]}' if _OUTDATED_KEYS[key] else 'removed'})" for key in outdated)
        yield f"outdated EPLB keys: {', '.join(changes)}. Today's vllm-ascend reads the new names, in eplb_config."
    if misplaced := [key for key in _EPLB_KEYS if key in config]:
        yield (
            f"misplaced EPLB keys: {', '.join(misplaced)} outside eplb_config, where today's vllm-ascend does not "
            'read them. Move them into "eplb_config": {...} in --additional-config.'
        )
    for key, value in inner.items():
        allowed = _EPLB_KEYS.get(key)
        if key not in _EPLB_KEYS and key not in _OUTDATED_KEYS:
            near = difflib.get_close_matches(key, _EPLB_KEYS, 1)
            yield f"eplb_config has the unknown key {key}.{f' Is it meant to be {near[0]}?' if near else ''}"
        elif allowed and (type(value) is not type(allowed[0]) or value not in allowed):
            yield f"eplb_config.{key} cannot be {json.dumps(value)}."
    if inner.get("dynamic_eplb") is True:
        env = {**os.environ, **server.program.env}
        if not any(env.get(name, "").lower() in ("true", "1") for name in ("DYNAMIC_EPLB", "EXPERT_MAP_RECORD")):
            yield "dynamic_eplb also needs DYNAMIC_EPLB: true in envs."
        if not server.command.expert_parallel:
            yield "dynamic_eplb needs --enable-expert-parallel."


def _kv_transfer(server: EngineServer, deployment: Rollout) -> Iterator[str]:
    config = _json(server, "--kv-transfer-config")
    if not config or server.role not in _KV_ROLES:
        return
    expected = _KV_ROLES[server.role][1]
    if config.get("kv_role") not in (expected, "kv_both"):
        yield f"kv_role is {config.get('kv_role')}, but a {server.role} is a {expected}."
    extra = config.get("kv_connector_extra_config")
    for role, (side, _) in _KV_ROLES.items():
        stated = extra.get(side) if isinstance(extra, dict) else None
        for key, flag in (("dp_size", "--data-parallel-size"), ("tp_size", "--tensor-parallel-size")):
            real = {str(other.command.number(flag)) for other in deployment.servers if other.role == role}
            if isinstance(stated, dict) and key in stated and not real & {str(stated[key]), "None"}:
                yield f"--kv-transfer-config has {side}.{key} {stated[key]}, but the {role}s' {flag} is {min(real)}."


def _instance(instance: list[EngineServer], deployment: Rollout) -> Iterator[str]:
    leader = instance[0]
    node, host = leader.program.node, leader.program.env["LOCAL_IP"]
    spans_nodes = any(server.program.node != node for server in instance)
    for server in instance:
        address = server.command.leader_address
        if address is None and spans_nodes and server.command.share:
            yield _at(server, f"its instance spans nodes, but the command lacks the address of node {node}.")
        elif address and address.isdecimal():
            yield _at(server, f"the leader's address is {address}, which looks like a port. Use node {node}'s.")
        elif address != host and (
            address in deployment.hosts or (spans_nodes and address in ("localhost", "127.0.0.1"))
        ):
            yield _at(server, f"the leader's address is {address}, but its instance is led by node {node}, {host}.")
        for flag in _SAME_IN_AN_INSTANCE:
            own, leading = server.command.flags.get(flag, "unset"), leader.command.flags.get(flag, "unset")
            if own != leading and server.command.share and {own, leading} != {"1", "unset"}:
                yield _at(server, f"{flag} is {own}, but {leading} on node {node}, in the same instance.")
        own_config, leading_config = (_json(member, "--additional-config") or {} for member in (server, leader))
        # A misplaced key has its own warning, which names the node at fault.
        in_place = not any(key in own_config or key in leading_config for key in _EPLB_KEYS)
        if in_place and own_config.get("eplb_config") != leading_config.get("eplb_config"):
            yield _at(server, f"its eplb_config differs from that of node {node}, in the same instance.")

    shares = [share for server in instance if (share := server.command.share)]
    if len(shares) == len(instance):
        held = Counter(rank for share in shares for rank in range(share.first, share.first + share.count))
        total, unit = shares[0].total, shares[0].unit
        wrong = [(rank, held[rank]) for rank in sorted({*range(total), *held}) if held[rank] != (rank < total)]
        for rank, count in wrong[:1]:
            cause = f"its instance has {unit}s 0 to {total - 1}, but {count or 'no'} server(s) run {unit} {rank}."
            yield _at(leader, f"{cause} Check the sizes and start ranks.")


def _devices(deployment: Rollout) -> Iterator[str]:
    available = deployment.cluster.devices_per_node
    for node in range(deployment.cluster.nodes):
        servers = [server for server in deployment.servers if server.program.node == node]
        counts = [server.command.devices for server in servers]
        if None not in counts and (used := sum(filter(None, counts))) not in (available, 0):
            yield _at(servers[0], f"its parallel sizes use {used} devices, but npu_per_node is {available}.")
        for server, count in zip(servers, counts, strict=True):
            for name in ("ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
                visible = server.program.env.get(name)
                if visible and count and (shown := len(visible.split(","))) < count:
                    yield _at(server, f"its parallel sizes use {count} devices, but {name} shows {shown}.")


def _ports(deployment: Rollout) -> Iterator[str]:
    programs = [deployment.proxy, deployment.scheduler, deployment.pool, *(s.program for s in deployment.servers)]
    owners: dict[tuple[str, int | None], Program] = {}
    reported = set()
    for program in (program for program in programs if program and program.port):
        place = (deployment.hosts[program.node], program.port)
        owner = owners.setdefault(place, program)
        if owner is not program and place not in reported:
            reported.add(place)
            yield (
                f"node {program.node}: its {program.name} and node {owner.node}'s {owner.name} both listen on "
                f"{place[0]}:{place[1]}. Give each its own port."
            )
