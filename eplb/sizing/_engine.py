"""What an engine adds to the kernels' time."""

from dataclasses import dataclass

from eplb.core import check_choice


@dataclass(frozen=True)
class EngineProfile:
    name: str | None  # None stands for a typical engine, where the user has named none
    step_ms: float  # its own time in every step
    request_us: float  # sampling and bookkeeping for each running request in a step
    prompt_layer_us: float  # a step with prompts runs outside a graph, and takes at least this for each layer
    small_kernels: float  # what the small kernels of a layer cost, as a multiple of the device's figure
    mixes: bool = True  # running requests ride along in a step with prompts; otherwise they stall
    reserves: bool = False  # a request gets the cache for its whole answer when it starts


# `python benchmarks/fit_sizing.py engines` gives the numbers.
ENGINES = {
    profile.name: profile
    for profile in (
        EngineProfile(None, 1.0, 10.0, 700.0, 1.0),
        EngineProfile("vllm", 1.0, 10.0, 700.0, 1.0),
        EngineProfile("sglang", 1.0, 10.0, 700.0, 1.0, mixes=False),
        EngineProfile("trtllm", 1.0, 10.0, 700.0, 1.0, reserves=True),
        EngineProfile("vllm-ascend", 1.0, 10.0, 700.0, 1.0),
    )
}


def choose_engine(name: str | None) -> EngineProfile:
    name = name and name.lower()
    if name is not None:
        check_choice("--engine", name, list(filter(None, ENGINES)))
    return ENGINES[name]
