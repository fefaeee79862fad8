"""`eplb status`, `pause`, `resume`, `rebalance`, `rollback`, `drain`, `undrain` and `export`."""

from contextlib import nullcontext, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import Annotated, Any

import typer
from rich.text import Text

from eplb.cli._app import JsonFlag, app, err, out, print_json
from eplb.cli._status_view import render_status
from eplb.core import SchedulerError

Where = Annotated[str, typer.Option("--scheduler", envvar="EPLB_SCHEDULER", metavar="HOST:PORT", help="Its address.")]
JobName = Annotated[str | None, typer.Option("--job", envvar="EPLB_JOB", help="Which job, if there are several.")]
KeyFile = Annotated[Path | None, typer.Option("--auth-key-file", help="File with the key; else EPLB_AUTH_KEY.")]
Authority = Annotated[
    Path | None, typer.Option("--tls-ca", envvar="EPLB_TLS_CA", help="Use TLS, and trust this PEM certificate.")
]
Ranks = Annotated[list[int], typer.Argument(metavar="RANK...", help="Ranks, as `eplb status` numbers them.")]
Wait = Annotated[
    float | None,
    typer.Option(min=0, metavar="SECONDS", help="Return only when the ranks have done it; exit 1 after this long."),
]

_LOCAL = "127.0.0.1:50001"
_PANEL = "Control a running scheduler"


def _client(address: str, key_file: Path | None, tls_ca: Path | None) -> Any:
    from eplb.wire import ScheduleManager, resolve_key

    return ScheduleManager(address, resolve_key(key_file=key_file), tls_ca=tls_ca)


def _show(answer: dict[str, Any], as_json: bool) -> None:
    if "warning" in answer:
        err.print(f"warning: {answer['warning']}", soft_wrap=True)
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
            live.update(render_status(state), refresh=True)
        else:
            out.print(render_status(state))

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
    forget: Annotated[
        bool, typer.Option("--forget", help="For a job that is gone for good: drop its orders and its alerts.")
    ] = False,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Balance again after `eplb pause` or `eplb rollback`.

    Example: eplb resume --scheduler 127.0.0.1:50001
    """
    _show(_client(address, key_file, tls_ca).control("forget" if forget else "resume", job=job), as_json)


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
def drain(
    ranks: Ranks,
    address: Where = _LOCAL,
    job: JobName = None,
    wait: Wait = None,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Move every expert of these ranks onto the others, and send them no more tokens. Serving goes on.

    Example: eplb drain 2 3 --scheduler 127.0.0.1:50001 --wait 60
    """
    _change_ranks("drain", _client(address, key_file, tls_ca), job, ranks, wait, as_json)


@app.command(rich_help_panel=_PANEL)
def undrain(
    ranks: Ranks,
    address: Where = _LOCAL,
    job: JobName = None,
    wait: Wait = None,
    key_file: KeyFile = None,
    tls_ca: Authority = None,
    as_json: JsonFlag = False,
) -> None:
    """Give drained ranks experts and tokens again.

    Example: eplb undrain 2 3 --scheduler 127.0.0.1:50001
    """
    _change_ranks("undrain", _client(address, key_file, tls_ca), job, ranks, wait, as_json)


def _change_ranks(
    command: str, client: Any, job: str | None, ranks: list[int], wait: float | None, as_json: bool
) -> None:
    from eplb.scheduler import rank_list

    ranks = list(rank_list("the list of ranks", ranks))
    answer = client.control(command, job=job, ranks=ranks)
    if wait is None:
        return _show(answer, as_json)
    deadline, named = monotonic() + wait, f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    while True:
        state = client.control("status", job=answer["job"])["jobs"][answer["job"]]
        # In another group the same numbers name other ranks.
        same_ranks = state["group"] is not None and answer["group"] in (None, state["group"])
        replaced = state["group"] is not None and not same_ranks
        reached = {*ranks} <= {*state["drained"]} if command == "drain" else {*ranks}.isdisjoint(state["empty_ranks"])
        done = same_ranks and reached
        if done or replaced or not monotonic() < deadline:
            break
        sleep(0.1)
    if done:
        reason = f"{named} {'drained' if command == 'drain' else 'back at work'}"
    elif replaced:
        reason = (
            f"not done: the engine regrouped or restarted meanwhile, so {named} may not mean the same any more. "
            "The order stands; `eplb status` shows for which ranks."
        )
    else:
        reason = (
            f"not done after {wait:g} s, and the order stands. Ranks commit only while they step. "
            f"Now: {next(iter(state['problems'].values()), state['reason'])}"
        )
    _show(answer | {"done": done, "reason": reason}, as_json)
    if not done:
        raise typer.Exit(1)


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
