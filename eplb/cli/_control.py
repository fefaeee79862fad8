"""`eplb status`, `pause`, `resume`, `rebalance`, `rollback` and `export`."""

from contextlib import nullcontext, suppress
from pathlib import Path
from time import sleep
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from eplb.cli._app import JsonFlag, app, err, out, print_json
from eplb.core import SchedulerError

Where = Annotated[str, typer.Option("--scheduler", envvar="EPLB_SCHEDULER", metavar="HOST:PORT", help="Its address.")]
JobName = Annotated[str | None, typer.Option("--job", envvar="EPLB_JOB", help="Which job, if there are several.")]
KeyFile = Annotated[Path | None, typer.Option("--auth-key-file", help="File with the key; else EPLB_AUTH_KEY.")]
Authority = Annotated[
    Path | None, typer.Option("--tls-ca", envvar="EPLB_TLS_CA", help="Use TLS, and trust this PEM certificate.")
]

_LOCAL = "127.0.0.1:50001"
_PANEL = "Control a running scheduler"
_RANKS_SHOWN = 16


def _client(address: str, key_file: Path | None, tls_ca: Path | None) -> Any:
    from eplb.wire import ScheduleManager, resolve_key

    return ScheduleManager(address, resolve_key(key_file=key_file), tls_ca=tls_ca)


def _show(answer: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(answer)
    else:
        out.print(f"job {answer['job']}: {answer['reason']}", soft_wrap=True)


@app.command(rich_help_panel=_PANEL)
def status(
    address: Where = _LOCAL,
    job: JobName = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C; with --json, a line each.")] = False,
    interval: Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds between refreshes.")] = 1.0,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what the scheduler is doing, and why.

    Example: eplb status --scheduler 127.0.0.1:50001 --watch
    """
    from rich.live import Live

    client = _client(address, key_file, tls_ca)
    live = Live(console=out, auto_refresh=False) if watch and out.is_terminal and not as_json else None

    def draw(state: dict[str, Any]) -> None:
        if as_json:
            print_json(state)
        elif live:
            live.update(_render(state), refresh=True)
        else:
            out.print(_render(state))

    first = client.control("status", job=job)
    with suppress(KeyboardInterrupt), live or nullcontext():
        draw(first)
        while watch:
            sleep(interval)
            try:
                draw(client.control("status", job=job))
            except SchedulerError as error:
                # A restart of the scheduler is just what someone who watches wants to see through.
                if live:
                    live.update(Text(str(error), "red"), refresh=True)
                else:
                    err.print(str(error), soft_wrap=True)


def _render(state: dict[str, Any]) -> RenderableType:
    if not state["jobs"]:
        return Text("The scheduler is running, and no rank has connected yet.")
    parts: list[RenderableType] = []
    for name, job in state["jobs"].items():
        flags = ", paused" * job["paused"] + ", observe-only" * job["observe_only"]
        title = f"job {name}: {job['ranks_connected']} of {job['world_size']} ranks connected{flags}"
        parts += [Text(title, "bold" if job["healthy"] else "bold red"), _summary(job), Text(), _ranks(job), Text()]
    return Group(*parts[:-1])


def _summary(job: dict[str, Any]) -> Table:
    from rich.filesize import decimal

    def figures(prefix: str, *kinds: str) -> str:
        return ", ".join(f"{job[key]:.3f} {kind}" for kind in kinds if job[key := f"{prefix}_{kind}"] is not None)

    last = job["last_decision"]
    rows = {
        "waiting": job["decision"] == "waiting" and job["reason"],
        "decision": last and f"{last['reason']} ({last['age']:.0f} s ago)",
        "model": job["layers"] and f"{job['layers']} layers x {job['experts']} experts, {job['slots_per_rank']} slots",
        "layout": f"version {job['layout_version']}, {job['plans_committed']} plans committed",
        "moved": f"{job['experts_moved']} experts, {decimal(job['bytes_moved'])}",
        "balance": figures("balance", "observed", "predicted", "bound"),
        "last gain": figures("gain", "observed", "predicted"),
    }
    table = Table.grid(padding=(0, 2))
    for label, text in rows.items():
        if text:
            table.add_row(f"  {label}", Text(text))
    return table


def _ranks(job: dict[str, Any]) -> Table:
    table = Table("  rank", "state", "window", "version", "reported", "last error", box=None, pad_edge=False)
    # With hundreds of ranks, those in trouble come first.
    shown = sorted(job["ranks"], key=lambda rank: (rank["state"] == "ok", not rank["last_error"]))[:_RANKS_SHOWN]
    for rank in sorted(shown, key=lambda rank: rank["rank"]):
        seen = rank["report_age"] is not None
        progress = (rank["window"], rank["layout_version"], f"{rank['report_age']:.1f} s ago") if seen else ("-",) * 3
        table.add_row(f"  {rank['rank']}", rank["state"], *map(str, progress), Text(rank["last_error"]))
    if len(shown) < len(job["ranks"]):
        table.caption = f"and {len(job['ranks']) - len(shown)} more in --json"
    return table


@app.command(rich_help_panel=_PANEL)
def pause(
    address: Where = _LOCAL,
    job: JobName = None,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Send no more plans until `eplb resume`. Ranks keep serving and reporting.

    Example: eplb pause --scheduler 127.0.0.1:50001 --job decode
    """
    _show(_client(address, key_file, tls_ca).control("pause", job=job), as_json)


@app.command(rich_help_panel=_PANEL)
def resume(
    address: Where = _LOCAL,
    job: JobName = None,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Balance again after `eplb pause` or `eplb rollback`.

    Example: eplb resume --scheduler 127.0.0.1:50001
    """
    _show(_client(address, key_file, tls_ca).control("resume", job=job), as_json)


@app.command(rich_help_panel=_PANEL)
def rebalance(
    address: Where = _LOCAL,
    job: JobName = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan's gain and cost; move nothing.")] = False,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Plan on the last window now, however small the gain, and also while paused.

    Example: eplb rebalance --scheduler 127.0.0.1:50001 --dry-run
    """
    from rich.filesize import decimal

    answer = _client(address, key_file, tls_ca).control("rebalance", job=job, dry_run=dry_run)
    if answer["moves"] and not as_json:
        outcome = "Sent; the ranks commit it as they step." if answer["sent"] else "Nothing was sent."
        answer["reason"] += f", copying {decimal(answer['bytes'])}. {outcome}"
    _show(answer, as_json)


@app.command(rich_help_panel=_PANEL)
def rollback(
    address: Where = _LOCAL,
    job: JobName = None,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Return to the layout before the last plan, and pause. Repeat it to go further back.

    Example: eplb rollback --scheduler 127.0.0.1:50001
    """
    _show(_client(address, key_file, tls_ca).control("rollback", job=job), as_json)


@app.command(rich_help_panel=_PANEL)
def export(
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the layout.")],
    address: Where = _LOCAL,
    job: JobName = None,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Save the layout that the ranks last reported, for `eplb scheduler --warm-start` or `eplb convert`.

    Example: eplb export --scheduler 127.0.0.1:50001 -o layout.json
    """
    from eplb.formats import write_layout

    answer = _client(address, key_file, tls_ca).control("export", job=job)
    layout = answer.pop("layout")
    write_layout(output, layout, answer["experts"])
    answer |= dict(zip(("layers", "ranks", "slots_per_rank"), layout.shape, strict=True))
    reason = f"wrote layout version {answer['layout_version']} to {output}"
    _show(answer | {"output": str(output), "reason": reason}, as_json)
