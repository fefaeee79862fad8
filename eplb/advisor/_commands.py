"""The commands and flags that apply the advice, with every setting that its figure rests on."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from eplb.advisor._advice import Advice
from eplb.advisor._setup import DISPATCH_OF
from eplb.formats import AscendRelease, runtime_flags

_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
_OPTIONS_FILE = "eplb-options.json"


def next_steps(advice: Advice, load_arguments: Sequence[str], ascend: AscendRelease | None = None) -> dict[str, str]:
    """By what each does. `load_arguments` name the loads and their model, as `eplb plan` takes them."""
    if advice.verdict == "off":
        return {}
    setup, spare = advice.replay.setup, advice.best.outcome.spare_slots
    words = ["eplb", "plan", *load_arguments, "--ranks", setup.ranks, "--spare-slots", spare]
    words += ["--nodes", setup.nodes, "--groups", setup.groups] * (setup.nodes > 1)
    words += ["--engine", setup.engine] * (setup.engine is not None)
    words += ascend.option if ascend else []
    # Without an engine, a format that the user adds must not change the rule behind the figure.
    words += ["--dispatch", setup.rule] * (setup.rule != DISPATCH_OF.get(setup.engine or ""))
    words += [f"--{'' if setup.group_locality else 'no-'}group-locality"] * (setup.group_locality is not None)
    words += ["--wake-cost", f"{setup.wake_cost:g}"] * bool(setup.wake_cost)
    if advice.verdict == "live":
        return _live_steps(advice, shlex.join(map(str, [*words, "--format", "eplb", "-o", "plan.json"])), ascend)
    name = {"trtllm": "plan.yaml", "omni": "plan.npy"}.get(setup.engine or "", "plan.json")
    what = (
        "Make the plan; it prints the flags that load it"
        if setup.engine
        else "Make the plan (add your engine's --format)"
    )
    return {what: shlex.join(map(str, [*words, "-o", name]))}


def _live_steps(advice: Advice, plan: str, ascend: AscendRelease | None) -> dict[str, str]:
    setup, best = advice.replay.setup, advice.best.outcome
    redundant = advice.redundant_experts(best.spare_slots)
    steps = {"Make the plan to start from": plan}
    options: dict[str, Any] = {"wake_cost": round(setup.wake_cost, 1)} if setup.wake_cost else {}
    options |= {} if setup.group_locality is None else {"group_locality": setup.group_locality}
    variables = f"EPLB_PLUGIN=runtime EPLB_LAYOUT=plan.json EPLB_INTERVAL={best.interval}"
    if options:
        steps["Save the scheduler's options"] = f"echo '{json.dumps(options)}' > {_OPTIONS_FILE}"
        variables += f" EPLB_OPTIONS={_OPTIONS_FILE}"
    # Under the rule "split", vLLM levels each step's load on the device. SGLang has no such rule.
    rules = {"vllm": ("even", "split"), "sglang": ("even", "nearest")}
    engines = [engine for engine in _NAMES if setup.engine in (None, engine) and setup.rule in rules[engine]]
    for engine in engines:
        level = " EPLB_DISPATCH=level" * (setup.rule == "split")
        flags = runtime_flags(engine, redundant, setup.rule)
        steps[f"{_NAMES[engine]}, with the runtime"] = f"{variables}{level} {_launch(advice, engine)} {flags}"
    if setup.engine == "vllm-ascend":
        own, words = (ascend or AscendRelease()).balancing(redundant)
        flags = shlex.join(["--enable-expert-parallel", *words])
        steps["vllm-ascend, with the runtime"] = " ".join([variables, *own, _launch(advice, "vllm"), flags])
    if setup.engine is None:
        nodes = f", nodes={setup.nodes}, groups={setup.groups}" * (setup.nodes > 1)
        steps["eplb's own runtime"] = (
            f"parallelize(model, spare_slots={best.spare_slots}); attach(model, interval={best.interval}{nodes})"
            + f"  # eplb scheduler --options {_OPTIONS_FILE}" * bool(options)
        )
    alone = next(option for option in advice.rivals if option.outcome.mode == "planner")
    locality = "" if setup.group_locality is None else f"EPLB_PLUGIN_GROUP_LOCALITY={setup.group_locality:d} "
    for engine in engines if setup.rule != "split" else []:
        flags = runtime_flags(engine, redundant, setup.rule, best.interval)
        steps[f"{_NAMES[engine]}, with EPLB_PLUGIN=1"] = (
            f"EPLB_PLUGIN=1 {locality}{_launch(advice, engine)} {flags}  # the planner alone: {alone.gain:+.1%}"
        )
    return steps


def _launch(advice: Advice, engine: str) -> str:
    ranks = advice.replay.setup.ranks
    if engine == "vllm":
        return f"vllm serve MODEL --data-parallel-size {ranks}"
    # SGLang sends tokens to the nearest replica only through an all-to-all back end.
    has_replicas = advice.redundant_experts(advice.best.outcome.spare_slots) > 0
    exchange = " --moe-a2a-backend deepep" * (advice.replay.setup.rule == "nearest" and has_replicas)
    return f"python -m sglang.launch_server --model-path MODEL --tp {ranks} --ep {ranks}{exchange}"
