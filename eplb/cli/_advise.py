from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from eplb.cli import _loads as shared
from eplb.cli._app import JsonFlag, app, err, out, print_json

if TYPE_CHECKING:
    from eplb.advisor import Advice

_COSTS = "Costs"


@app.command()
def advise(
    loads: shared.Loads,
    ranks: Annotated[int, typer.Option(min=1, max=4096, help="Expert-parallel ranks.", show_default=False)],
    report: Annotated[Path | None, typer.Option(help="Also write one self-contained HTML page.")] = None,
    spare_slots: Annotated[
        str | None, typer.Option(metavar="N,N", help="Spare slots per rank to try.", show_default="0,1,2")
    ] = None,
    intervals: Annotated[
        str | None,
        typer.Option(metavar="N,N", help="Steps between plans to try.", show_default="three that suit the trace"),
    ] = None,
    nodes: shared.Nodes = 1,
    groups: shared.Groups = None,
    model: shared.Model = None,
    expert_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="One expert of one layer, such as 44MB.",
            show_default="from --model",
            rich_help_panel=_COSTS,
        ),
    ] = None,
    bandwidth: Annotated[
        str | None,
        typer.Option(
            metavar="RATE",
            help="Into one rank: 25GB/s, 200Gbit/s, or a file from `eplb bench transfer`.",
            rich_help_panel=_COSTS,
        ),
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The most that spare slots may take on a rank.", rich_help_panel=_COSTS),
    ] = None,
    step_ms: Annotated[float, typer.Option(help="One step without balancing.", rich_help_panel=_COSTS)] = 50,
    pause_ms: Annotated[
        float, typer.Option(help="How long a round of live planning stops serving.", rich_help_panel=_COSTS)
    ] = 5,
    expert_share: Annotated[
        float, typer.Option(help="The share of that step spent in routed experts.", rich_help_panel=_COSTS)
    ] = 0.5,
    dense_layers: shared.DenseLayers = None,
    experts: shared.Experts = None,
    tokens_per_step: shared.TokensPerStep = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay recorded load to learn whether balancing pays, and with which settings.

    Example: eplb advise sample:granite --ranks 8 --expert-bytes 3MB --bandwidth 25GB/s --report report.html
    """
    from rich.progress import Progress

    from eplb.advisor import (
        Costs,
        Replay,
        advise as advise_on,
        as_json as advice_as_json,
        check_can_draw,
        next_steps as steps_after,
        write_report,
    )
    from eplb.formats import parse_bandwidth, parse_bytes
    from eplb.planner import warm_up

    if report is not None:
        shared.check_output(report, [*loads, bandwidth], model)
        check_can_draw()
    shape = shared.open_model(model, dense_layers)
    costs = Costs(
        parse_bytes(expert_bytes) if expert_bytes is not None else shape.expert_bytes if shape else None,
        None if bandwidth is None else parse_bandwidth(bandwidth),
        step_ms / 1e3,
        expert_share,
        None if max_memory is None else parse_bytes(max_memory),
        pause_ms / 1e3,
    )
    tried = shared.parse_list(spare_slots, "--spare-slots"), shared.parse_list(intervals, "--intervals", least=1)
    recorded = shared.read_loads(loads, shape, dense_layers, experts, tokens_per_step)
    shared.print_notes(recorded.notes)
    replay = Replay(recorded.counts, recorded.timed, ranks, nodes, groups or (shape.groups if shape else 1), *tried)
    with Progress(console=err, transient=True, disable=not err.is_terminal) as progress:
        task = progress.add_task("Compiling the planner, once per install", total=None)
        warm_up()
        progress.update(task, description="Replaying", total=replay.plans)
        advice = advise_on(replay, replay.run(lambda: progress.advance(task)), costs)

    given = {"ranks": ranks, "nodes": nodes if nodes > 1 else None, "groups": groups, "model": model}
    given |= {"dense-layers": dense_layers, "experts": experts, "tokens-per-step": tokens_per_step}
    flags = [word for name, value in given.items() if value is not None for word in (f"--{name}", str(value))]
    next_steps = steps_after(advice, [*loads, *flags])
    if report is not None:
        write_report(report, advice, loads, recorded.layer_ids, next_steps, recorded.notes)
    if as_json:
        more = {"next_steps": next_steps, "notes": recorded.notes, "report": str(report) if report else None}
        print_json(advice_as_json(advice) | more)
        return
    _show(advice, next_steps)
    if report is not None:
        out.print(f"Wrote {report}.", soft_wrap=True)


def _show(advice: "Advice", next_steps: Mapping[str, str]) -> None:
    from rich import box
    from rich.table import Table

    from eplb.advisor import describe_trace, table_rows

    out.print(advice.headline, style="bold")
    out.print(f"{advice.reason}\n\n{describe_trace(advice)}:")
    names, *rows = table_rows(advice)
    table = Table("", names[0], box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in names[1:]:
        table.add_column(name, justify="right")
    for option, row in zip(advice.options, rows, strict=True):
        chosen = option is advice.chosen
        table.add_row(">" * chosen, *row, style="bold" if chosen else None)
    out.print(table)
    for what, how in next_steps.items():
        out.print(f"{what}:\n  {how}", soft_wrap=True)
    for title, items in (("Not known", advice.unknowns), ("Assumed", advice.assumptions)):
        for item in items:
            out.print(f"{title}: {item}")
