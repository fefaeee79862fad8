"""SGLang's checks of its EPLB and data-parallel flags.

They are in srt/arg_groups/parallel_hook.py, srt/arg_groups/validation_hook.py and srt/eplb/eplb_manager.py.
"""

from collections.abc import Iterator

from eplb.cluster.flags._command import CommandLine
from eplb.cluster.flags._names import unknown_flags

VERSION = "SGLang 0.5.23"
SAME = (
    *("--ep-size", "--attn-dp-size", "--enable-dp-attention", "--moe-a2a-backend", "--enable-eplb"),
    *("--ep-num-redundant-experts", "--ep-dispatch-algorithm", "--eplb-algorithm", "--eplb-rebalance-num-iterations"),
)
KNOWN = (
    *("--tp-size", "--dp-size", "--data-parallel-size", "--ep-size", "--expert-parallel-size"),
    *("--attention-data-parallel-size", "--moe-data-parallel-size", "--moe-a2a-backend"),
    *("--speculative-moe-a2a-backend", "--flashinfer-a2a-dispatch-type"),
    *("--enable-eplb", "--eplb-algorithm", "--eplb-rebalance-num-iterations", "--eplb-rebalance-layers-per-chunk"),
    *("--eplb-min-rebalancing-utilization-threshold", "--ep-num-redundant-experts", "--ep-dispatch-algorithm"),
    *("--init-expert-location", "--expert-distribution-recorder-mode", "--expert-distribution-recorder-buffer-size"),
)
_ADVICE = {
    "--enable-expert-parallel": "It is vLLM's. Give --ep-size.",
    "--enable-ep-moe": "Give --ep-size.",
    "--enable-deepep-moe": "Write --moe-a2a-backend deepep.",
    "--num-redundant-experts": "Write --ep-num-redundant-experts.",
    "--eplb-config": "It is vLLM's. Use --ep-num-redundant-experts and --eplb-rebalance-num-iterations.",
    "--enable-expert-distribution-metrics": "Write --expert-balancedness-report-mode server_log.",
    "--headless": "It is vLLM's. A --node-rank above 0 is enough.",
}
_FAMILIES = ("deepseek", "deepseek_vec", "elasticity_aware")
_CHOICES = {
    "--ep-dispatch-algorithm": ("static", "dynamic", "fake", "lp"),
    "--eplb-algorithm": ("auto", *_FAMILIES, *(f"{family}_hierarchical" for family in _FAMILIES)),
    "--expert-distribution-recorder-mode": ("stat", "stat_approx", "per_pass", "per_token"),
}


def expert_ranks(command: CommandLine) -> int | None:
    """An all-to-all back end spans every TP rank, whatever --ep-size says."""
    spans = command.flags.get("--moe-a2a-backend", "none") not in ("none", "ascend_tp")
    return command.number("--tensor-parallel-size" if spans else "--ep-size")


def mistakes(command: CommandLine) -> Iterator[str]:
    yield from unknown_flags(command, KNOWN, _ADVICE)
    for flag, choices in _CHOICES.items():
        if (value := command.flags.get(flag, choices[0])) not in choices and "$" not in value:
            yield f"{flag} cannot be {value!r:.40}. Choose from {', '.join(choices)}."
    yield from _sizes(command)
    yield from _eplb(command)


def _sizes(command: CommandLine) -> Iterator[str]:
    tp, nodes = command.number("--tensor-parallel-size"), command.number("--nnodes")
    replicas, attention = command.number("--data-parallel-size"), command.number("--attn-dp-size")
    if command.has("--enable-dp-attention") and attention == 1:  # the older spelling of --attn-dp-size
        replicas, attention = 1, replicas
    if replicas and replicas > 1:
        if attention and attention > 1:
            yield "--dp-size and --attn-dp-size cannot both be above 1. Keep one."
        elif nodes and nodes > 1:
            yield f"the replicas of --dp-size cannot span nodes. Write --attn-dp-size {replicas}, or drop --nnodes."
    if tp and attention and tp % attention:
        yield f"the {attention} groups of DP attention do not divide --tp-size {tp}."
    world = command.product("tensor", "pipeline")
    if world and nodes and world % nodes and command.flags.get("--elastic-ep-join-mode") != "scale":
        yield f"--nnodes {nodes} does not divide the {world} ranks of --tp-size and --pp-size."
    if tp and (ep := expert_ranks(command)) and tp % ep:
        yield f"--ep-size {ep} does not divide --tp-size {tp}, which counts all the ranks."


def _eplb(command: CommandLine) -> Iterator[str]:
    rule = command.flags.get("--ep-dispatch-algorithm")
    if rule in ("static", "lp") and command.flags.get("--moe-a2a-backend", "none") == "none":
        yield f"--ep-dispatch-algorithm {rule} needs a --moe-a2a-backend. Without one, use dynamic."
    if not command.has("--enable-eplb"):
        if command.number("--ep-num-redundant-experts", 0) and not (rule or "--init-expert-location" in command.flags):
            yield "redundant experts get no tokens without --enable-eplb or --init-expert-location."
        elif idle := [flag for flag in command.flags if flag.startswith("--eplb-rebalance")]:
            yield f"{idle[0]} rebalances nothing without --enable-eplb."
        return
    if expert_ranks(command) == 1 and command.flags.get("--elastic-ep-join-mode") != "scale":
        yield "--enable-eplb needs expert parallelism. Give an --ep-size above 1, or a --moe-a2a-backend."
    steps = command.number("--eplb-rebalance-num-iterations", 1000)
    kept = command.number("--expert-distribution-recorder-buffer-size", None)
    if steps is not None and kept and kept > steps:
        yield f"--expert-distribution-recorder-buffer-size {kept} is above --eplb-rebalance-num-iterations {steps}."
