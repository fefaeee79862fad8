import shlex
from typing import Annotated, Any, Literal

import typer
from rich.table import Table

from eplb.cli._app import JsonFlag, app, err, out, print_json
from eplb.cluster import format_schedule, level_values, parse_schedule, priorities
from eplb.core import InvalidArgumentError

LINKS = {"sdma": "SDMA", "roce": "RoCE"}


def _size(axis: str, kind: str, text: str = "") -> Any:
    return typer.Option(f"--{axis}", f"--{kind}-parallel-size", help=f"{kind.capitalize()}-parallel size.{text}")


@app.command()
def qos(
    model: Annotated[str | None, typer.Option(help="A config.json, its folder or a hub id.")] = None,
    tp: Annotated[int, _size("tp", "tensor")] = 1,
    dp: Annotated[int, _size("dp", "data")] = 1,
    pp: Annotated[int, _size("pp", "pipeline")] = 1,
    ep: Annotated[int | None, _size("ep", "expert", " Default: tp x cp x dp.")] = None,
    cp: Annotated[int, _size("cp", "context")] = 1,
    ulysses: Annotated[int, typer.Option(help="The part of cp that is Ulysses; the rest is a ring.")] = 1,
    ep_spans_tp: Annotated[bool, typer.Option("--ep-spans-tp", help="EP groups are consecutive ranks.")] = False,
    topology: Annotated[Literal["a2", "a3", "gpu"], typer.Option(case_sensitive=False, help="The hardware.")] = "a3",
    block: Annotated[int | None, typer.Option(help="Ranks on one scale-up fabric. Default: 8; 384 on a3.")] = None,
    phase: Annotated[Literal["decode", "prefill"], typer.Option(help="What this pool computes.")] = "decode",
    tokens: Annotated[int | None, typer.Option(help="Per DP replica and step. Default: 128; 8192 in prefill.")] = None,
    input_len: Annotated[int, typer.Option(help="Tokens in a prompt.")] = 4096,
    output_len: Annotated[int, typer.Option(help="Tokens in an answer.")] = 1024,
    dispatch: Annotated[Literal["a2a", "ag"], typer.Option(help="All-to-all or all-gather.")] = "a2a",
    moves: Annotated[float, typer.Option(help="Experts that reach a rank per step during a migration.")] = 1,
    disaggregated: Annotated[bool, typer.Option("--disaggregated", help="KV moves between pools.")] = False,
    overlap: Annotated[bool, typer.Option("--overlap", help="Two micro-batches overlap.")] = False,
    mode: Annotated[
        Literal["auto", "manual"] | None,
        typer.Option("--mode", "--aiqos-mode", help="Default: manual if there is a schedule."),
    ] = None,
    schedule: Annotated[
        str | None, typer.Option("--schedule", "--aiqos-schedule", help="Levels by hand: '{tp:high,pp:low}'.")
    ] = None,
    enable_roce: Annotated[
        bool, typer.Option("--enable-roce", "--aiqos-enable-roce", help="Also export the RoCE schedule.")
    ] = False,
    aiqos: Annotated[bool, typer.Option("--aiqos", help="Accepted from MindSpeed; always on.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Assign network priorities, so that expert migration does not delay token dispatch.

    Example: eplb qos --model deepseek-ai/DeepSeek-V3 --tp 4 --dp 8 --topology a2 --disaggregated --enable-roce
    """
    from eplb.cluster import Parallelism, Topology, Workload, assign, derive_domains
    from eplb.models import read_model

    if mode is not None and (mode == "manual") != (schedule is not None):
        raise InvalidArgumentError("manual mode needs --schedule, and auto mode takes none. Drop --mode, or match it.")
    fabric = Topology.of(topology, block)
    layout = Parallelism(tp, dp, pp, tp * cp * dp if ep is None else ep, cp, ulysses, ep_spans_tp)
    if tokens is None:
        tokens = 128 if phase == "decode" else 8192
    work = Workload(phase, tokens, input_len, output_len, dispatch, moves, disaggregated, overlap)
    if model is None and schedule is None:
        raise InvalidArgumentError("give --model to derive the priorities, or --schedule '{tp:high,pp:low}'.")
    shape = read_model(model, guess=True) if model else None
    domains = derive_domains(shape, layout, work, fabric.ranks_per_node) if shape else []
    if not domains and schedule is None:
        raise InvalidArgumentError("a single rank has no traffic. Give the layout with --tp, --dp, --pp or --cp.")

    result: dict[str, Any] = {"mode": "auto" if schedule is None else "manual", "ranks": layout.world}
    result["domains"] = {
        domain.name: {
            "groups": domain.groups,
            "total_bytes": domain.total,
            "exposed_share": domain.exposed_share,
            "links": [link for link in LINKS if fabric.shares(domain, link)],
        }
        for domain in domains
    }
    result |= {"schedules": {}, "conflict_bytes": {}, "environment": {}, "warnings": []}
    if shape and shape.guessed and (cp > 1 or disaggregated):
        result["warnings"].append("this model's attention is not known, so the cp and kv traffic is a rough guess.")
    for link, title in LINKS.items():
        if schedule is None:
            found = assign(domains, fabric, link)
            levels = found.schedule
            result["conflict_bytes"][link] = {"assigned": found.conflict, "one_queue": found.conflict_in_one_queue}
        else:
            levels = parse_schedule(schedule)
        result["schedules"][link], result[link] = levels, priorities(levels, link)
        if enable_roce if link == "roce" else topology == "a3":
            result["environment"][f"EPLB_QOS_{link.upper()}"] = format_schedule(levels)
        rank_of = {value: rank for rank, value in enumerate(level_values(link).values())}
        dispatch_value, migration_value = result[link]["dispatch"], result[link]["migration"]
        if rank_of.get(migration_value, 1) >= rank_of.get(dispatch_value, 1) and (schedule or "migration" in levels):
            result["warnings"].append(f"on {title}, migration is not below dispatch and can delay it.")
    if not result["environment"]:
        result["warnings"].append(f"{topology} has priorities on RoCE only. Add --enable-roce to export them.")
    if as_json:
        print_json(result)
    else:
        _show(result)


def _show(result: dict[str, Any]) -> None:
    domains = result["domains"]
    traffic = ("groups", "first group", "MB per step", "exposed") if domains else ()
    table = Table("domain", *traffic, *LINKS.values(), box=None)
    listed = dict.fromkeys([*domains, *result["schedules"]["sdma"], "migration"])
    for name in listed:
        cells = [""] * len(traffic)
        if domain := domains.get(name):
            count, size = domain["groups"].shape
            first = [str(rank) for rank in domain["groups"][0]]
            members = ",".join(first if size < 4 else [*first[:2], "..", first[-1]])
            cells = [f"{count} x {size}", members, f"{domain['total_bytes'] / 1e6:,.2f}"]
            cells.append(f"{domain['exposed_share']:.0%}")
        levels = [f"{result[link][name]} {result['schedules'][link].get(name, '')}" for link in LINKS]
        table.add_row(name, *cells, *levels)
    out.print(table)
    others = (f"{name} {value}/{result['roce'][name]}" for name, value in result["sdma"].items() if name not in listed)
    out.print(f"\nOther groups (SDMA/RoCE): {', '.join(others)}")
    for link, conflict in result["conflict_bytes"].items():
        assigned, before = conflict["assigned"] / 1e6, conflict["one_queue"] / 1e6
        out.print(f"Conflict on {LINKS[link]}: {assigned:,.2f} MB per step, against {before:,.2f} in one queue")
    for name, value in result["environment"].items():
        out.print(f"export {name}={shlex.quote(value)}", soft_wrap=True)
    for warning in result["warnings"]:
        err.print(f"warning: {warning}", soft_wrap=True)
