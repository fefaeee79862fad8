"""What `eplb run` shows while it runs and when it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

_BAR = 24


@contextmanager
def showing_progress(console: Console) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar on a terminal; elsewhere a line for each tenth of the run."""
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def show(event: dict[str, Any]) -> None:
            step, steps = event.get("step", 0), event.get("steps")
            text = event.get("phase") or f"step {step} of {steps}, {event['plans_committed']} plans committed"
            bar.update(task, description=text, completed=step, total=steps)
            if event.get("keep"):
                console.print(text, soft_wrap=True)
            elif not console.is_terminal and (not steps or step * 10 // steps > (step - 1) * 10 // steps):
                console.print(text)

        yield show


def show_summary(console: Console, summary: dict[str, Any]) -> None:
    console.print(
        f"{summary['steps']} steps on {summary['ranks']} ranks in {summary['seconds']:.1f} s: "
        f"{summary['plans_committed']} plans committed, {summary['experts_moved']} experts moved."
    )
    if summary["max_abs_error"] is not None:
        console.print(f"Largest difference from the unsharded model: {summary['max_abs_error']:.1e}.")
    if "regroups" in summary:
        rows = ", ".join(map(str, summary["rank_load_after"]))
        console.print(f"{len(summary['regroups'])} regroups. Tokens per rank in the last window: {rows}.")
        return
    console.print(
        f"Balance over the whole run: {summary['balance_static']:.3f} with the start layout, "
        f"{summary['balance_live']:.3f} as served."
    )
    if summary.get("router_ties"):
        console.print(f"At {summary['router_ties']} ties in the router, it was given the expert that was served.")
    before, after = summary["rank_load_before"], summary["rank_load_after"]
    console.print(f"\nTokens per rank in the last window, in the least even layer ({summary['shown_layer']}):")
    table = Table("rank", "before (start layout)", "after (as served)", box=None)
    peak = max(*before, *after, 1)
    for rank, loads in enumerate(zip(before, after, strict=True)):
        table.add_row(str(rank), *(f"{load:7.0f} {'#' * round(_BAR * load / peak)}" for load in loads))
    console.print(table)
