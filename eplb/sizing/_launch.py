"""The command that starts an engine with the best row that it accepts."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from eplb.formats import NO_REPLICAS_ON_A2
from eplb.sizing._batch import Row
from eplb.sizing._parallel import Deployment, Parallel
from eplb.sizing._refusals import engines_for, refusal
from eplb.sizing._search import Question

Words = list[object]

_VARIABLES = ("$NODE_RANK", "$MASTER_ADDR", "$MASTER_ADDR:29500")  # left for the shell to expand


@dataclass(frozen=True)
class _Server:
    """What the engines' flags are made from."""

    deployment: Deployment
    row: Row
    model: str
    hosts: int
    redundant: int  # slots beyond one for each expert, over all ranks
    balances: bool
    planned: bool  # the row rests on eplb's plan for a load

    @property
    def overlaps(self) -> bool:
        return any(step["two_batch_overlap"] for step in self.row["steps"].values())

    @property
    def all_to_all(self) -> bool:
        parallel = self.deployment.parallel
        return parallel.ep == parallel.devices > 1 and (self.hosts > 1 or self.overlaps)


def launches(question: Question, rows: list[Row]) -> list[Row]:
    """One for each device and phase. `rows` are ranked."""
    found: dict[tuple[str, str], Row] = {}
    devices = {device.name: device for device in question.devices}
    for row in rows:
        if (key := (row["device"], row["phase"])) in found:
            continue
        parallel = Parallel(row["num_devices"], row["tp"], row["ep"], row["moe_dp"])
        deployment = Deployment(question.model, devices[row["device"]], question.settings, parallel)
        chosen = question.settings.engine.name
        for engine in [chosen] if chosen else engines_for(deployment.device):
            if not refusal(deployment, engine, row["spare_slots"]):
                found[key] = _launch(deployment, row, engine, planned=question.loads is not None)
                break
    return list(found.values())


def _launch(deployment: Deployment, row: Row, engine: str, planned: bool) -> Row:
    parallel, model, settings = deployment.parallel, deployment.model, deployment.settings
    hosts = -(-parallel.devices // deployment.device.host_devices)
    redundant = row["slots_per_rank"] * parallel.ep - model.experts
    balances = parallel.ep > 1 and (planned or redundant > 0 or hosts > 1)
    path = Path(model.name)
    name = str(path.parent) if path.name == "config.json" else "MODEL" if path.suffix == ".json" else model.name
    server = _Server(deployment, row, name, hosts, redundant, balances, planned)
    words, notes = {"sglang": _sglang, "trtllm": _trtllm}.get(engine, _vllm)(server, engine)
    if hosts > 1 and engine != "trtllm":
        headless = " Add --headless on all but the first." * (engine != "sglang")
        notes.append(f"Run it on each of the {hosts} hosts, with NODE_RANK and the first host's MASTER_ADDR.{headless}")
    if engine == "vllm-ascend":
        notes.append(settings.ascend.note)
    if deployment.device.gathers_tokens and not settings.ascend.v2 and settings.engine.name != "sglang":
        notes.append(f"{NO_REPLICAS_ON_A2}.")
    if row["phase"] != "aggregated" and engine != "sglang":
        notes.append("Add the settings of your KV connector.")
    if model.stored.experts.weights <= 16 and settings.precision.experts != model.stored.experts:
        notes.append(f"Serve a checkpoint in {settings.precision.experts}; this one is in {model.stored.experts}.")
    command = " ".join(word if word in _VARIABLES else shlex.quote(word) for word in map(str, words))
    return {key: row[key] for key in ("phase", "device", "parallel")} | {
        "engine": engine,
        "command": command,
        "notes": notes,
    }


def _vllm(server: _Server, engine: str) -> tuple[Words, list[str]]:
    parallel, settings, ascend = server.deployment.parallel, server.deployment.settings, engine == "vllm-ascend"
    words: Words = ["vllm", "serve", server.model, "--tensor-parallel-size", parallel.tp]
    words += ["--data-parallel-size", parallel.dp] * (parallel.dp > 1)
    words += ["--enable-expert-parallel"] * (parallel.ep > 1)
    # A decode step is not bound by the budget for prompts, but vLLM wants one that holds every running request.
    step_tokens = max(settings.max_batched_tokens, server.row["batch_size"] * (1 + settings.drafts))
    words += ["--max-num-seqs", server.row["batch_size"], "--max-num-batched-tokens", step_tokens]
    if settings.drafts:
        words += ["--speculative-config", _json(method="mtp", num_speculative_tokens=settings.drafts)]
    if server.hosts > 1:
        words += ["--nnodes", server.hosts, "--node-rank", "$NODE_RANK", "--master-addr", "$MASTER_ADDR"]
    if ascend:
        words += ["--quantization", "ascend"] * (settings.precision.experts.weights < 16)
        if not server.balances:
            return [*settings.ascend.variables, *words], []
        variables, flags = settings.ascend.balancing(server.redundant, separators=(",", ":"))
        # Where all ranks see all tokens, the plug-in makes them choose the same replica.
        plugin = server.planned or (server.redundant > 0 and server.deployment.device.gathers_tokens)
        return [*["EPLB_PLUGIN=1"] * plugin, *variables, *words, *flags], []
    words += ["--kv-cache-dtype", "fp8"] * (settings.precision.kv == 8)
    if server.all_to_all and parallel.dp > 1:
        kind = "low_latency" if server.row["phase"] == "decode" else "high_throughput"
        words += ["--all2all-backend", f"deepep_{kind}", *["--enable-dbo"] * server.overlaps]
    if server.balances:
        words += ["--enable-eplb", "--eplb-config", _json(num_redundant_experts=server.redundant)]
    return ["EPLB_PLUGIN=1"] * (server.balances and server.planned) + words, []


def _sglang(server: _Server, engine: str) -> tuple[Words, list[str]]:
    parallel, settings, row = server.deployment.parallel, server.deployment.settings, server.row
    # SGLang's TP size is all its devices, and its two limits are over all DP replicas.
    words: Words = ["python", "-m", "sglang.launch_server", "--model-path", server.model, "--tp-size", parallel.devices]
    words += ["--attn-dp-size", parallel.dp] * (parallel.dp > 1)
    words += ["--ep-size", parallel.ep] * (parallel.ep > 1)
    words += ["--max-running-requests", row["concurrency"]]
    words += ["--chunked-prefill-size", settings.max_batched_tokens * parallel.dp]
    words += ["--kv-cache-dtype", "fp8_e4m3"] * (settings.precision.kv == 8)
    if server.all_to_all:
        words += ["--moe-a2a-backend", "deepep", *["--enable-two-batch-overlap"] * server.overlaps]
    if settings.drafts:
        words += ["--speculative-algorithm", "EAGLE", "--speculative-num-steps", settings.drafts]
        words += ["--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", settings.drafts + 1]
    words += ["--enable-eplb", "--ep-num-redundant-experts", server.redundant] * server.balances
    words += ["--disaggregation-mode", row["phase"]] * (row["phase"] != "aggregated")
    if server.hosts > 1:
        words += ["--nnodes", server.hosts, "--node-rank", "$NODE_RANK", "--dist-init-addr", "$MASTER_ADDR:29500"]
    return ["EPLB_PLUGIN=1"] * (server.balances and server.planned) + words, []


def _trtllm(server: _Server, engine: str) -> tuple[Words, list[str]]:
    parallel, settings = server.deployment.parallel, server.deployment.settings
    words: Words = ["trtllm-serve", server.model, "--tp_size", parallel.devices, "--ep_size", parallel.ep]
    words += ["--enable_attention_dp"] * (parallel.dp > 1)
    words += ["--max_batch_size", server.row["batch_size"], "--max_num_tokens", settings.max_batched_tokens]
    words += ["--enable_chunked_prefill"]
    words += ["--kv_cache_dtype", "fp8"] * (settings.precision.kv == 8)
    notes = [f"Start it on {server.hosts} hosts under MPI, with trtllm-llmapi-launch."] * (server.hosts > 1)
    if settings.drafts:
        notes.append(f"In its --config file, set speculative_config to MTP with {settings.drafts} draft tokens.")
    if server.balances:
        spare = server.row["spare_slots"]
        notes.append(f"For the balance: eplb plan LOAD --ranks {parallel.ep} --spare-slots {spare} -o placement.yaml")
    return words, notes


def _json(**values: object) -> str:
    return json.dumps(values, separators=(",", ":"))
