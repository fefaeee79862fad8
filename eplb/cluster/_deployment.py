"""From a cluster file and its hosts to every process, with its environment and command. Nothing is started."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from eplb.cluster._command import CommandLine
from eplb.cluster._file import DECODER, NO_ROLE, PREFILLER, SERVER, Cluster, Template
from eplb.cluster._kv_pool import PoolSetup
from eplb.cluster._section import Section
from eplb.cluster._variables import Scope, Unknown
from eplb.core import FormatError

PROXY_SCRIPT = "examples/disaggregated_prefill_v1/load_balance_proxy_server_example.py"
_INTERFACE_VARIABLES = (
    "HCCL_SOCKET_IFNAME",
    "NCCL_SOCKET_IFNAME",
    "GLOO_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
    "NIC_NAME",
)
_JOB_PREFIXES = {PREFILLER: "prefill", DECODER: "decode", SERVER: "instance", NO_ROLE: "instance"}


@dataclass(frozen=True)
class Program:
    name: str
    node: int
    argv: list[str]
    env: dict[str, str]  # on top of the launcher's own
    host: str
    port: int | None = None
    health: str | None = None  # the HTTP path that answers once it is ready

    @property
    def url(self) -> str:
        return f"http://{self.host}:{self.port}"


@dataclass(frozen=True)
class EngineServer:
    template: Template
    program: Program
    command: CommandLine
    role: str
    job: str | None
    unknown: list[Unknown]
    overridden: list[str]  # variables of the file that the launcher sets otherwise


@dataclass(frozen=True)
class Rollout:
    cluster: Cluster
    hosts: Sequence[str]
    instances: list[list[EngineServer]]  # each with its leader first
    proxy: Program | None
    scheduler: Program | None
    pool: Program | None
    files: dict[str, str]  # that this node writes before its servers start

    @property
    def servers(self) -> list[EngineServer]:
        return sorted((server for instance in self.instances for server in instance), key=lambda s: s.program.node)

    @property
    def http_programs(self) -> list[Program]:
        """Clients talk to the first."""
        programs = [self.proxy, *(server.program for server in self.servers)]
        return [program for program in programs if program and program.health]


def placeholders(nodes: int) -> list[str]:
    return [f"<node-{node}>" for node in range(nodes)]


def deploy(
    cluster: Cluster, hosts: Sequence[str], node: int = 0, interface: str = "<interface>", folder: str = "<folder>"
) -> Rollout:
    """`interface` and the scratch `folder` are those of `node`: no node knows another's."""

    def scope(template: Template, injected: dict[str, str]) -> Scope:
        facts = {f"NODE_{index}_IP": host for index, host in enumerate(hosts)} | {"MODEL": cluster.model}
        facts |= dict.fromkeys(("NODE_INDEX", "LWS_WORKER_INDEX"), str(template.node))
        facts |= {"NUM_NODES": str(cluster.nodes), "NPU_PER_NODE": str(cluster.devices_per_node)}
        facts |= {"SERVER_PORT": template.variables.get("PORT", "8080"), **template.variables}
        injected = {"LOCAL_IP": hosts[template.node], "MASTER_IP": hosts[0]} | injected
        env = {name: value.text() for name, value in template.env.items()}
        return Scope(injected, env, facts, paths={name: value.path for name, value in template.env.items()})

    def draft(template: Template) -> CommandLine:
        # MASTER_IP follows from the instances, which follow from these commands.
        names = scope(template, {"MASTER_IP": "<master>"})
        return CommandLine([names.expand(word, template.words_path) for word in template.words])

    def expand_on(index: int, path: str, text: str) -> str:
        names = scope(next(template for template in cluster.templates if template.node == index), {})
        expanded = names.expand(text, path)
        for unknown in (unknown for unknown in names.unknown if unknown.path == path):
            raise FormatError(f"{path}: unknown variable ${unknown.name}. Define it in envs, or write $$.")
        return expanded

    pool = None
    if cluster.kv_pool:
        pool = cluster.kv_pool.setup(hosts[0], folder, partial(expand_on, node, "kv_pool.config"))
    shared = dict.fromkeys(_INTERFACE_VARIABLES, interface) | (pool.env if pool else {})
    scheduler = None
    if balancing := cluster.balancing:
        host, port = hosts[balancing.node], balancing.port
        args = [expand_on(balancing.node, "eplb.args", word) for word in balancing.args]
        argv = [sys.executable, "-m", "eplb", "scheduler", *args, "--host", host, "--port", str(port)]
        scheduler = Program("scheduler", balancing.node, argv, {}, host, port)
        shared["EPLB_SCHEDULER"] = f"{host}:{port}"

    instances, jobs = [], Counter[str]()
    for role, nodes in cluster.roles.items():
        drafts = [(item, draft(item)) for index in nodes for item in cluster.templates if item.node == index]
        for members in _group(drafts):
            leader, command = members[0]
            spans_nodes = any(template.node != leader.node for template, _ in members)
            master = 0 if cluster.schema == "C" else leader.node if spans_nodes else nodes[0]
            injected, job = shared | {"MASTER_IP": hosts[master]}, None
            if balancing and command.expert_parallel:
                job = injected["EPLB_JOB"] = f"{_JOB_PREFIXES[role]}-{jobs[_JOB_PREFIXES[role]]}"
                jobs[_JOB_PREFIXES[role]] += 1
            instance = []
            for template, _ in members:
                values = dict.fromkeys(("HCCL_IF_IP", "LOCAL_IP"), hosts[template.node]) | injected
                instance.append(_server(template, scope(template, values), values, role, job))
            instances.append(instance)

    servers = [server for instance in instances for server in instance]
    first = next(server.program for server in servers if server.program.node == 0)
    script = scope(cluster.templates[0], {}).value("DISAGGREGATED_PREFILL_PROXY_SCRIPT") or PROXY_SCRIPT
    proxy = _proxy(cluster, servers, hosts[0], script) if cluster.proxy_port else None
    return Rollout(cluster, hosts, instances, proxy, scheduler, _pool(pool, first), pool.files if pool else {})


def _group(drafts: list[tuple[Template, CommandLine]]) -> list[list[tuple[Template, CommandLine]]]:
    """Split one role's servers into instances: a server with rank 0 starts one, and the others join."""
    leaders = [i for i, (_, c) in enumerate(drafts) if c.share and c.share.first == 0 and not c.headless]
    groups = {leader: [drafts[leader]] for leader in leaders}
    # A leader that runs its whole instance has no room for more.
    joinable = [i for i in leaders if (share := drafts[i][1].share) and share.count < share.total]
    for index, (_, command) in enumerate(drafts):
        if index not in leaders:
            named = [i for i in joinable if drafts[i][1].leader_address == command.leader_address]
            candidates = named or joinable or [-1]
            leader = max((i for i in candidates if i < index), default=candidates[0])
            groups.setdefault(leader, []).append(drafts[index])
    return list(groups.values())


def _server(template: Template, names: Scope, injected: dict[str, str], role: str, job: str | None) -> EngineServer:
    env = {name: names.value(name) or "" for name in (*template.env, "SERVER_PORT", *injected)}
    command = CommandLine([names.expand(word, template.words_path) for word in template.words])
    port = command.port
    if port is None and command.engine is None and ("SERVER_PORT" in template.env or role in (PREFILLER, DECODER)):
        port = env["SERVER_PORT"]
    host, number = injected["LOCAL_IP"], None
    # A port that is still a variable has its own warning.
    if port is not None and not command.headless and "$" not in port:
        number = Section(port, f"{template.words_path}: its port").port()
        if command.flags.get("--host") in ("127.0.0.1", "localhost") and not host.startswith("127."):
            host = "127.0.0.1"
    program = Program(template.name, template.node, command.argv, env, host, number, "/health" if number else None)
    overridden = [name for name in injected if name in template.env and "$" not in template.env[name].text()]
    return EngineServer(template, program, command, role, job, list(dict.fromkeys(names.unknown)), overridden)


def _proxy(cluster: Cluster, servers: list[EngineServer], host: str, script: str) -> Program:
    beside_file = cluster.path.parent / script
    path = (beside_file if beside_file.exists() else Path(script)).absolute()
    argv = [sys.executable, str(path), "--host", host, "--port", str(cluster.proxy_port)]
    for role in (PREFILLER, DECODER):
        serving = [server for server in servers if server.role == role and not server.command.headless]
        if not serving:
            raise FormatError(f"every {role} is headless, so the proxy has none to call. One must serve HTTP.")
        argv += [f"--{role}-hosts", *(server.program.host for server in serving)]
        argv += [f"--{role}-ports", *(str(server.program.port or "<unknown>") for server in serving)]
    return Program("proxy", 0, argv, {}, host, cluster.proxy_port, "/healthcheck")


def _pool(pool: PoolSetup | None, first: Program) -> Program | None:
    # With node 0's environment, which has the library paths that the service needs too.
    return Program("kv pool", 0, pool.argv, first.env, first.env["LOCAL_IP"], pool.port) if pool else None
