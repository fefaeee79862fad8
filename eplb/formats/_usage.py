"""The flags that make an engine load a placement, and share tokens between replicas as the plan assumed."""

import json
import shlex
from pathlib import Path

from eplb.formats._engines import Placement


def how_to_load(
    output: Path, placement: Placement, format: str, engine: str | None = None, dispatch: str | None = None
) -> str:
    path = str(output.absolute())
    redundant = placement.layout[0].size - placement.experts
    if format == "eplb":
        # Without EPLB_OBSERVE_ONLY, the runtime would go on to balance live from this start.
        variables = f"EPLB_PLUGIN=runtime EPLB_LAYOUT={shlex.quote(path)} EPLB_OBSERVE_ONLY=1"
        engines = {"vllm": "vLLM", "sglang": "SGLang"}
        flags = [
            f"{name}'s {runtime_flags(each, redundant, dispatch)}"
            for each, name in engines.items()
            if each == engine or engine not in engines
        ]
        return f"{variables}, and {' or '.join(flags)}"
    ascend = json.dumps({"eplb_config": {"expert_map_path": path}})
    return {
        "sglang": f"--init-expert-location {shlex.quote(path)} {_sglang_flags(redundant, dispatch)}",
        "vllm-ascend": f"--additional-config {shlex.quote(ascend)}",
        "trtllm": f"moe_config: {{load_balancer: {json.dumps(path)}}}",
        "omni": f"pattern_path: {json.dumps(path)}",
    }[format]


def runtime_flags(engine: str, redundant: int, dispatch: str | None = None, interval: int | None = None) -> str:
    """What turns on balancing in vLLM or SGLang. `interval` is for the engine's own loop, not the runtime's."""
    if engine == "sglang":
        every = f" --eplb-rebalance-num-iterations {interval}" if interval else ""
        return f"--enable-eplb{every} {_sglang_flags(redundant, dispatch)}"
    config = {"window_size": interval, "step_interval": interval} if interval else {}
    config["num_redundant_experts"] = redundant
    return f"--enable-expert-parallel --enable-eplb --eplb-config '{json.dumps(config)}'"


def _sglang_flags(redundant: int, dispatch: str | None) -> str:
    # The nearest replica is SGLang's default wherever it allows it, which is with an all-to-all back end.
    even = " --ep-dispatch-algorithm dynamic" if redundant and dispatch == "even" else ""
    return f"--ep-num-redundant-experts {redundant}{even}"
