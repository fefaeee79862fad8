"""`eplb scheduler`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from eplb.cli._app import app
from eplb.core import FormatError, InvalidArgumentError


def _flag(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


def _mindie(name: str, text: str) -> Any:
    return _flag("MindIE-SD's flags", text, *dict.fromkeys((f"--{name}", f"--{name.replace('_', '-')}")))


_MOVE, _FILES, _SECURITY = "When to move", "Files and metrics", "Security"


@app.command()
def scheduler(
    context: typer.Context,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="Port to listen on; 0 takes a free one.")] = 50001,
    options: Annotated[
        Path | None, typer.Option(help="YAML or JSON file with any option below or of eplb.Planner. Flags win.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log every decision, not only changes.")] = False,
    observe_only: Annotated[
        bool | None, _flag(_MOVE, "Report what balancing would gain, and move nothing.", "--observe-only")
    ] = None,
    min_gain: Annotated[float | None, _flag(_MOVE, "Least gain in balance that is worth a plan.")] = None,
    max_moves: Annotated[int | None, _flag(_MOVE, "Most moves in a plan.")] = None,
    max_moves_per_rank: Annotated[int | None, _flag(_MOVE, "Most moves to one rank in a plan.")] = None,
    payback_steps: Annotated[
        int | None, _flag(_MOVE, "A plan must repay its copying within this many steps (1000).")
    ] = None,
    max_bytes_per_step: Annotated[
        str | None, _flag(_MOVE, "Most that a rank receives per step, such as 256MB.", metavar="SIZE")
    ] = None,
    bandwidth: Annotated[
        str | None,
        _flag(_MOVE, "Until ranks have timed a copy: 25GB/s, or the file of `eplb bench transfer`.", metavar="RATE"),
    ] = None,
    record: Annotated[str | None, _flag(_FILES, "Record the load to this .npz.", metavar="FILE")] = None,
    warm_start: Annotated[
        str | None, _flag(_FILES, "Move newly started ranks to this layout first.", metavar="FILE")
    ] = None,
    metrics_port: Annotated[int | None, _flag(_FILES, "Serve /metrics and /health on this port.")] = None,
    metrics_host: Annotated[str | None, _flag(_FILES, "Address for the metrics (127.0.0.1).")] = None,
    silent_seconds: Annotated[float | None, _flag(_FILES, "Call a rank silent after this long (10).")] = None,
    auth_key_file: Annotated[Path | None, _flag(_SECURITY, "File with the key; else EPLB_AUTH_KEY.")] = None,
    job_key: Annotated[
        list[str] | None, _flag(_SECURITY, "Give a job a key of its own; repeatable.", metavar="JOB=FILE")
    ] = None,
    tls_cert: Annotated[str | None, _flag(_SECURITY, "Require TLS, with this PEM certificate.", metavar="FILE")] = None,
    tls_key: Annotated[str | None, _flag(_SECURITY, "The certificate's private key.", metavar="FILE")] = None,
    world_size: Annotated[int | None, _mindie("world_size", "Refuse a job with another number of ranks.")] = None,
    expert_num: Annotated[int | None, _mindie("expert_num", "Refuse another number of experts.")] = None,
    block_num: Annotated[int | None, _mindie("block_num", "Refuse more MoE layers than this.")] = None,
    max_move: Annotated[int | None, _mindie("max_move", "In mode EX, the swaps per layer in a plan.")] = None,
    redundant: Annotated[int | None, _mindie("redundant", "Spare slots per rank, for drop-in ranks.")] = None,
    mode: Annotated[str | None, _mindie("mode", "A2A, AG or EX, for drop-in ranks.")] = None,
    auth_key: Annotated[str | None, _mindie("auth_key", "The key itself. Other users can see it in `ps`.")] = None,
) -> None:
    """Run the standalone scheduler until SIGTERM or Ctrl-C. It learns each job's shape from its ranks.

    Example: EPLB_AUTH_KEY=$(cat key) eplb scheduler --port 50001 --metrics-port 9100
    """
    from eplb.scheduler import Options, option_names, serve
    from eplb.wire import resolve_key

    key = resolve_key(auth_key, auth_key_file)
    keywords = _read_options(options) if options else {}
    keywords |= {name: value for name in option_names() if (value := context.params.get(name)) is not None}
    for entry in job_key or ():
        job, _, file = entry.partition("=")
        if not file:
            raise InvalidArgumentError("--job-key takes JOB=FILE, such as decode=decode.key.")
        keywords["job_keys"] = {**keywords.get("job_keys", {}), job: resolve_key(key_file=Path(file))}
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("eplb").setLevel(logging.DEBUG if verbose else logging.INFO)
    serve((host, port), key, Options.from_keywords(keywords))


def _read_options(path: Path) -> dict[str, Any]:
    from eplb.formats import is_json, parse_json, parse_yaml, read_content, reading

    with reading(path) as file:
        text = read_content(file)
        document = isinstance(text, str) and (parse_json if is_json(text) else parse_yaml)(text)
        if not isinstance(document, dict):
            raise FormatError("it holds no options. Write one `name: value` a line, such as `max_moves: 64`.")
    return {str(name).replace("-", "_").lower(): value for name, value in document.items()}
