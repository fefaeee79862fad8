"""The advice as rows and sentences, for the terminal, JSON and the report alike."""

from typing import Any

from eplb.advisor._advice import Advice
from eplb.advisor._pricing import Option, count, size

_COLUMNS = ("Balancing", "Spare", "Balance", "Gain", "Tokens/s", "Moves", "Memory", "Migration")


def describe_trace(advice: Advice) -> str:
    replay = advice.replay
    steps, layers, experts = replay.counts.shape
    return (
        f"{count(steps, 'step' if replay.timed else 'total')} of {count(layers, 'MoE layer')} x {experts} experts, "
        f"on {count(replay.setup.ranks, 'rank')}"
    )


def table_rows(advice: Advice) -> list[tuple[str, ...]]:
    """The columns' names, then a row for each option and rival. Columns without a figure are left out."""
    columns = zip(_COLUMNS, *map(_row, advice.options + advice.rivals), strict=True)
    return list(zip(*(column for column in columns if set(column[1:]) - {"", "?"}), strict=True))


def _row(option: Option) -> tuple[str, ...]:
    live, seconds = option.outcome.interval is not None, option.migration_seconds
    memory = "?" if option.memory_bytes is None else size(option.memory_bytes) + ("" if option.fits else " (over)")
    migration = "?" if seconds is None else f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.0f} ms"
    return (
        option.name,
        f"{option.outcome.spare_slots}{'*' * option.slows_steps}",
        f"{option.balance:.3f}",
        f"{option.gain:+.1%}" if option.outcome.mode != "none" and option.tokens_per_s != 0 else "",
        f"{option.tokens_per_s:,.0f}" if option.tokens_per_s else "",
        f"{option.moves:,}" if live else "",
        memory if option.outcome.spare_slots else "",
        migration if live else "",
    )


def as_json(advice: Advice) -> dict[str, Any]:
    def option(option: Option) -> dict[str, Any]:
        outcome = option.outcome
        return {
            "mode": outcome.mode,
            "spare_slots": outcome.spare_slots,
            "redundant_experts": advice.redundant_experts(outcome.spare_slots),
            "interval": outcome.interval,
            "balance": option.balance,
            "balance_by_phase": advice.by_phase(option),
            "expert_speedup": option.expert_speedup,
            "gain": option.gain,
            "tokens_per_s": option.tokens_per_s,
            "devices_saved": option.devices_saved,
            "plans_committed": len(outcome.commits),
            "moves": option.moves,
            "memory_bytes": option.memory_bytes,
            "migration_seconds": option.migration_seconds,
            "fits": option.fits,
            "slows_steps": option.slows_steps,
        }

    replay, serving = advice.replay, advice.costs.serving
    return {
        "verdict": advice.verdict,
        "summary": f"{advice.headline} {advice.reason}",
        "recommendation": option(advice.chosen),
        "options": [option(each) for each in advice.options],
        "rivals": [option(each) for each in advice.rivals],
        "gain_is_placeholder": advice.costs.placeholder,
        "expected_error": serving.expected_error if serving else None,
        "size_command": size_command(advice),
        "dispatch": replay.setup.rule,
        "wake_cost": replay.setup.wake_cost,
        **dict(zip(("steps", "layers", "experts"), replay.counts.shape, strict=True)),
        "ranks": replay.setup.ranks,
        "time_axis": replay.timed,
        "held_out": replay.held_out,
        "steps_scored": len(replay.scored),
        "unknowns": advice.unknowns,
        "assumptions": advice.assumptions,
    }


def size_command(advice: Advice) -> str | None:
    """The line of `eplb size` that gives the static plan's tokens/s."""
    serving = advice.costs.serving
    return serving.command(advice.best.outcome.spare_slots) if serving and serving.command else None
