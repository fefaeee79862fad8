"""Pricing each outcome of a replay, and choosing one."""

from dataclasses import dataclass

from eplb.advisor._replay import FEWEST_LIVE_STEPS, Outcome, Replay
from eplb.core import InvalidArgumentError

# In throughput: the least that makes balancing worth turning on, and what each addition must earn to be chosen.
WORTH_TURNING_ON = 0.02
WORTH_A_SPARE_SLOT = 0.01
WORTH_GOING_LIVE = 0.01
WORTH_A_SHORTER_INTERVAL = 0.005

_FEW_STEPS = 24
_FEW_TOKENS = 16


@dataclass(frozen=True)
class Costs:
    expert_bytes: int | None = None
    bandwidth: float | None = None  # bytes per second into one rank
    step_seconds: float = 0.05  # without balancing
    expert_share: float = 0.5  # of that time, spent waiting for the busiest rank's experts
    max_memory: int | None = None  # bytes per rank for spare slots
    pause_seconds: float = 0.005  # for each round of planning, with or without moves

    def __post_init__(self) -> None:
        if not 0 < self.expert_share <= 1:
            raise InvalidArgumentError(f"--expert-share is {self.expert_share}. Give a share above 0, up to 1.")
        if not 0 < self.step_seconds < 1e6:
            raise InvalidArgumentError(f"--step-ms is {self.step_seconds * 1e3:g}. Give milliseconds above 0.")
        if not 0 <= self.pause_seconds < 1e6:
            raise InvalidArgumentError(f"--pause-ms is {self.pause_seconds * 1e3:g}. Give milliseconds, zero or more.")
        for option, value in (("--bandwidth", self.bandwidth), ("--max-memory", self.max_memory)):
            if value is not None and self.expert_bytes is None:
                raise InvalidArgumentError(f"{option} needs the size of an expert. Give --model or --expert-bytes.")


@dataclass(frozen=True, eq=False)
class Option:
    """An outcome and what it is worth. A cost that cannot be known is None."""

    outcome: Outcome
    balance: float
    expert_speedup: float
    gain: float  # in throughput, after pauses and migration
    moves: int
    memory_bytes: int | None  # per rank
    migration_seconds: float | None  # over all scored steps
    fits: bool  # within the memory allowed

    @property
    def name(self) -> str:
        live = f"live, every {count(self.outcome.interval or 0, 'step')}"
        return {"none": "no balancing", "static": "static plan", "live": live, "bound": "bound"}[self.outcome.mode]


@dataclass(frozen=True, eq=False)
class Advice:
    replay: Replay
    costs: Costs
    options: list[Option]  # the first is no balancing
    best: Option  # of those that balance; no balancing if none fits
    verdict: str  # off, static or live

    @property
    def chosen(self) -> Option:
        return self.options[0] if self.verdict == "off" else self.best

    def find(self, mode: str, spare_slots: int) -> Option | None:
        """The best option of one mode and size."""
        found = [o for o in self.options if (o.outcome.mode, o.outcome.spare_slots) == (mode, spare_slots)]
        return max(found, key=lambda option: _merit(option, self.replay), default=None)

    @property
    def headline(self) -> str:
        outcome = self.best.outcome
        slots = f"{count(outcome.spare_slots, 'spare slot')} per rank" if outcome.spare_slots else "no spare slots"
        if self.verdict == "off":
            return "Leave balancing off." if self.replay.held_out else "Leave balancing off, as far as totals show."
        if self.verdict == "live":
            return f"Balance live, every {count(outcome.interval or 0, 'step')}, with {slots}."
        return f"Use one static plan, with {slots}." if self.replay.held_out else f"Try a static plan, with {slots}."

    @property
    def reason(self) -> str:
        none, best, held_out = self.options[0], self.best, self.replay.held_out
        if best is none:
            return "None of the spare slots tried fits within --max-memory."
        where = "these very totals"
        if held_out:
            where = f"{count(len(self.replay.scored), 'step' if self.replay.timed else 'load')} that no plan had seen"
        balance = f"balance goes from {none.balance:.3f} to {best.balance:.3f} on {where}"
        gain = f"an estimated {best.gain:+.1%} in throughput"
        if self.verdict == "off":
            setting = f"{best.name}, {count(best.outcome.spare_slots, 'spare slot')}"
            return f"At best ({setting}), {balance}: {gain}. Balancing is worth turning on from {WORTH_TURNING_ON:.0%}."
        text = f"{balance.capitalize()}: {gain}{'' if held_out else ' if traffic stays the same'}"
        text += f", for {size(best.memory_bytes)} more on each rank." if best.memory_bytes else "."
        other = self.find("static" if self.verdict == "live" else "live", best.outcome.spare_slots)
        if other is not None:
            text += f" {'One static plan' if self.verdict == 'live' else 'Live balancing'} gives {other.gain:+.1%}."
        return text

    @property
    def unknowns(self) -> list[str]:
        replay, costs = self.replay, self.costs
        unknowns = []
        if not replay.timed:
            unknowns.append(
                "Totals have no time axis. They cannot show how uneven single steps are, whether live balancing pays, "
                "or at which interval, and real balance is lower than shown. Record counts per step to find out."
            )
        elif not replay.intervals:
            unknowns.append(f"Live balancing cannot be tried on fewer than {FEWEST_LIVE_STEPS} steps. Record more.")
        if replay.timed and len(replay.scored) < _FEW_STEPS:
            unknowns.append(f"With only {count(len(replay.scored), 'step')} scored, small differences may be chance.")
        if replay.timed and (tokens := replay.scored.mean()) < _FEW_TOKENS:
            unknowns.append(
                f"An expert gets {tokens:.1f} tokens a step. Steps this small are bound by reading weights rather "
                "than by tokens, so the real gain may be much lower."
            )
        if not replay.held_out:
            unknowns.append(
                "One total leaves nothing unseen to score on, so the plan is scored on the load that it was made for. "
                "Give a second load from another time to see whether it holds."
            )
        if costs.expert_bytes is None:
            unknowns.append("Memory is not counted. Give --model or --expert-bytes.")
        if replay.intervals and costs.bandwidth is None:
            unknowns.append("Migration time is not counted, which flatters live balancing. Give --bandwidth.")
        return unknowns

    @property
    def assumptions(self) -> list[str]:
        costs = self.costs
        assumptions = [
            f"Without balancing, experts take {costs.expert_share:.0%} of a step (--expert-share). "
            "Their time follows the busiest rank's tokens, and replicas share tokens evenly."
        ]
        if self.replay.groups_stay_on_nodes:
            assumptions.append(
                "Each router group stays on one node, which limits every plan and the bound. --groups 1 frees them."
            )
        if self.replay.intervals:
            assumptions.append(
                f"A step takes {costs.step_seconds * 1e3:g} ms (--step-ms), and each round of live planning stops "
                f"serving for {costs.pause_seconds * 1e3:g} ms (--pause-ms)."
            )
        if self.replay.intervals and costs.bandwidth:
            assumptions.append(
                f"Serving also stops while the busiest rank receives its experts at {size(costs.bandwidth)}/s. "
                "Moving them in the background costs less."
            )
        return assumptions


def advise(replay: Replay, outcomes: list[Outcome], costs: Costs) -> Advice:
    options = [_price(outcome, outcomes[0], replay, costs) for outcome in outcomes]
    allowed = [option for option in options if option.outcome.mode in ("static", "live") and option.fits]
    paying = [option for option in allowed if option.gain >= WORTH_TURNING_ON]
    if not paying:
        return Advice(replay, costs, options, max(allowed, key=lambda option: option.gain, default=options[0]), "off")
    best = max(paying, key=lambda option: _merit(option, replay))
    return Advice(replay, costs, options, best, best.outcome.mode)


def _price(outcome: Outcome, unbalanced: Outcome, replay: Replay, costs: Costs) -> Option:
    speedup = float(unbalanced.peaks.sum() / outcome.peaks.sum())
    memory = migration = None
    if costs.expert_bytes is not None:
        memory = outcome.spare_slots * outcome.peaks.shape[1] * costs.expert_bytes
        if costs.bandwidth is not None:
            migration = sum(c.busiest_rank_moves for c in outcome.commits) * costs.expert_bytes / costs.bandwidth
    stalled = (migration or 0) / (len(outcome.peaks) * costs.step_seconds)
    if outcome.interval:
        stalled += costs.pause_seconds / (outcome.interval * costs.step_seconds)
    time = 1 - costs.expert_share + costs.expert_share / speedup + stalled
    moves = sum(commit.moves for commit in outcome.commits)
    fits = costs.max_memory is None or (memory or 0) <= costs.max_memory
    return Option(outcome, float(replay.balance(outcome)), speedup, 1 / time - 1, moves, memory, migration, fits)


def _merit(option: Option, replay: Replay) -> float:
    merit = option.gain - WORTH_A_SPARE_SLOT * option.outcome.spare_slots
    if interval := option.outcome.interval:
        merit -= WORTH_GOING_LIVE + WORTH_A_SHORTER_INTERVAL * sum(other > interval for other in replay.intervals)
    return merit


def count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'' if number == 1 else 's'}"


def size(amount: float) -> str:
    scale, unit = next(
        ((s, u) for s, u in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if amount >= s), (1, "B")
    )
    return f"{amount / scale:.1f}".removesuffix(".0") + f" {unit}"
