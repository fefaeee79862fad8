"""From steps to what users see: latency and throughput of one instance, for arrays of batch sizes."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from eplb.sizing._memory import memory_gib
from eplb.sizing._network import Amount
from eplb.sizing._parallel import Deployment
from eplb.sizing._settings import Phase
from eplb.sizing._step import Seconds, Step, step_seconds


@dataclass(frozen=True)
class ExpertWork:
    """The spare slots of each rank, and the busiest rank's systematic excess in each kind of step."""

    spare_slots: Amount = 0
    prefill_excess: Amount = 0.0
    decode_excess: Amount = 0.0


@dataclass(frozen=True)
class Estimate:
    tokens_per_s: Amount  # of the instance: input tokens in prefill, cached ones too, and output tokens otherwise
    requests_per_s: Amount
    ttft_ms: Amount | None
    tpot_ms: Amount | None
    steps: dict[str, Seconds]  # "prefill", "decode" or both
    needs: dict[str, tuple[Amount, float]]  # for each limit, what is needed and what is allowed
    memory: dict[str, Amount]

    @property
    def fits(self) -> np.ndarray:
        return np.asarray(reduce(np.logical_and, (needed <= allowed for needed, allowed in self.needs.values())))


def estimate(deployment: Deployment, phase: Phase, batch: np.ndarray, experts: ExpertWork) -> Estimate:
    """`batch` is the requests that one DP replica holds at a time, in a closed loop: each that ends is replaced."""
    settings = deployment.settings
    slots, serving = deployment.least_slots + experts.spare_slots, settings.serving_ms / 1e3
    decode_steps = max(settings.output_length - 1, 1) / settings.tokens_per_step  # prefill yields the first token
    steps: dict[str, Seconds] = {}
    needs: dict[str, tuple[Amount, float]] = {}
    ttft = tpot = None

    if phase != "prefill":
        steps["decode"] = step_seconds(deployment, Step(0, batch, slots, experts.decode_excess))
        tpot = (steps["decode"]["total"] + serving) / settings.tokens_per_step
        cycle = tpot * settings.tokens_per_step * decode_steps
    if phase != "decode":
        # Prompts are cut freely to fill the steps, as engines do. In one instance, running requests ride along.
        most_riders = (batch - 1) * (phase == "aggregated" and settings.output_length > 1)
        room = settings.max_batched_tokens - most_riders * (1 + settings.drafts)
        needs["max_batched_tokens"] = (settings.max_batched_tokens - room + 1, settings.max_batched_tokens)
        count = -(-batch * settings.new_tokens // np.maximum(room, 1))
        riders = np.minimum(np.minimum(most_riders, batch - batch / count), batch * decode_steps / count)
        tokens = batch * settings.new_tokens / count
        share = tokens / (tokens + riders * (1 + settings.drafts))
        excess = share * experts.prefill_excess + (1 - share) * experts.decode_excess
        steps["prefill"] = step_seconds(deployment, Step(tokens, riders, slots, excess))
        seconds = steps["prefill"]["total"] + serving
        if tpot is None:
            ttft = cycle = count * seconds
        else:
            ridden = count * riders / (batch * decode_steps)
            ttft = seconds * _mean_first_step(batch, count)
            cycle = count * seconds + (1 - ridden) * cycle * (settings.output_length > 1)
            tpot = ridden * seconds / settings.tokens_per_step + (1 - ridden) * tpot

    memory = memory_of(deployment, phase, batch, experts.spare_slots)
    needs["memory"] = (sum(memory.values()), deployment.device.memory_gib)
    ttft_ms, tpot_ms = (None if latency is None else 1e3 * latency for latency in (ttft, tpot))
    for name, latency, limit in (("ttft", ttft_ms, settings.ttft_ms), ("tpot", tpot_ms, settings.tpot_ms)):
        if latency is not None:
            needs[name] = (latency, limit)
    requests_per_s = batch * deployment.parallel.dp / cycle
    return Estimate(
        requests_per_s * tokens_per_request(phase, settings.input_length, settings.output_length),
        requests_per_s,
        ttft_ms,
        tpot_ms,
        steps,
        needs,
        memory,
    )


def tokens_per_request(phase: Phase, input_length: int, output_length: int) -> int:
    return {"prefill": input_length, "decode": max(output_length - 1, 1), "aggregated": output_length}[phase]


def memory_of(deployment: Deployment, phase: Phase, batch: Amount, spare_slots: Amount) -> dict[str, Amount]:
    settings = deployment.settings
    context = settings.input_length if phase == "prefill" else settings.decode_context
    if phase == "decode":
        tokens = batch * (1 + settings.drafts)
    else:
        tokens = np.minimum(batch * settings.new_tokens, settings.max_batched_tokens)
    return memory_gib(deployment, spare_slots, batch, context, tokens)


def _mean_first_step(batch: np.ndarray, count: np.ndarray) -> np.ndarray:
    """When a whole batch arrives at once, request j ends its prefill in step ceil(j * count / batch)."""
    return (count + 1 + (count - np.gcd(count, batch)) / batch) / 2
