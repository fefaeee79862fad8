"""What an engine adds to the kernels' time."""

from dataclasses import dataclass

from eplb.core import check_choice


@dataclass(frozen=True)
class EngineProfile:
    name: str | None  # None stands for a typical engine, where the user has named none
    step_ms: float  # its own time in every step
    request_us: float  # sampling and bookkeeping for each running request in a step
    prompt_layer_us: float  # a step with prompts runs outside a graph, and takes at least this for each layer
    fixed_share: float  # of the kernels' fixed costs, what is left after fusing them and running them side by side
    gathered: float  # prompts that start in one step, on average, without DP
    uneven: float  # with DP, how many more requests than the mean each replica is padded to, as a share
    mixes: bool = True  # running requests ride along in a step with prompts; otherwise they stall
    reserves: bool = False  # a request gets the cache for its whole answer when it starts


# `python benchmarks/fit_sizing.py engines` gives the numbers.
ENGINES = {
    profile.name: profile
    for profile in (
        EngineProfile(None, 0.27, 9.5, 940, 0.68, 2, 0.3),
        EngineProfile("vllm", 0.57, 6.9, 610, 0.51, 2.1, 0.15),
        EngineProfile("sglang", 0.78, 10, 2600, 0.79, 2.3, 0.15, mixes=False),
        EngineProfile("trtllm", 0.85, 11, 790, 0.48, 2, 0.26, reserves=True),
        EngineProfile("vllm-ascend", 8.7, 18, 680, 7.1, 2.6, 0.11),
    )
}


def choose_engine(name: str | None) -> EngineProfile:
    name = name and name.lower()
    if name is not None:
        check_choice("--engine", name, list(filter(None, ENGINES)))
    return ENGINES[name]
