"""The options and steps that commands which read and write files share."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from eplb.cli._app import err
from eplb.core import InvalidArgumentError, ModelShape, read_model

if TYPE_CHECKING:
    import numpy as np

    from eplb.formats import Placement

SAMPLE = "sample:granite"


class Format(str, Enum):
    SGLANG = "sglang"
    VLLM_ASCEND = "vllm-ascend"
    TRTLLM = "trtllm"
    OMNI = "omni"
    EPLB = "eplb"


Loads = Annotated[
    list[str],
    typer.Argument(
        metavar="LOAD",
        help=f"Recorded loads of one model, oldest first: files, an engine's folder, or {SAMPLE}.",
        show_default=False,
    ),
]
OutputFormat = Annotated[
    Format | None,
    typer.Option(
        "--format",
        case_sensitive=False,
        metavar="FORMAT",
        help="sglang, vllm-ascend, trtllm, omni or eplb. By default .yaml is trtllm, .npy omni, "
        ".pt sglang, and any other name eplb, unless plan's --current is sglang or vllm-ascend.",
    ),
]
Model = Annotated[
    str | None,
    typer.Option(help="The model's config.json, folder or hub id: gives dense layers, groups and expert size."),
]
DenseLayers = Annotated[
    int | None,
    typer.Option(min=0, max=4096, help="Dense layers before the first MoE layer, if the file does not show them."),
]
Experts = Annotated[
    int | None, typer.Option(min=1, help="Experts per layer, if the file names only those with tokens.")
]
TokensPerStep = Annotated[
    int | None, typer.Option(min=1, help="Tokens that make one step of a top-k log without steps.", show_default="256")
]
Nodes = Annotated[int, typer.Option(min=1, help="Machines that the ranks are spread over.")]
Groups = Annotated[
    int | None, typer.Option(min=1, help="The router's expert groups.", show_default="from --model, or 1")
]


@dataclass(frozen=True, eq=False)
class Recorded:
    counts: "np.ndarray"  # [steps, MoE layers, experts], without idle steps
    layer_ids: tuple[int, ...]
    timed: bool  # False when each step is the total of a whole recording
    notes: tuple[str, ...]


def open_model(source: str | None, dense_layers: int | None) -> ModelShape | None:
    model = None if source is None else read_model(source)
    if model and dense_layers not in (None, model.moe_layer_ids[0]):
        raise InvalidArgumentError(
            f"--dense-layers is {dense_layers}, but {source} starts with {model.moe_layer_ids[0]}. Give one of the two."
        )
    return model


def locate(load: str) -> str:
    return str(files("eplb.advisor") / "data" / "granite.npz") if load == SAMPLE else load


def read_loads(
    names: list[str],
    model: ModelShape | None,
    dense_layers: int | None,
    experts: int | None,
    tokens_per_step: int | None,
) -> Recorded:
    from dataclasses import replace

    from eplb.formats import join, moe_layers, read_trace

    experts = experts or (model.experts if model else None)
    traces = [read_trace(locate(name), experts, tokens_per_step) for name in names]
    timed = [len(trace.counts) > 1 or trace.pass_ids is not None for trace in traces]
    notes = []
    if any(timed) and not all(timed):
        traces = [replace(trace, counts=trace.counts.sum(0, keepdims=True), pass_ids=None) for trace in traces]
        notes.append("Some loads are totals and others have steps, so each was taken as one total.")
    trace = join(traces, names)
    counts, layer_ids = moe_layers(trace, dense_layers, model)
    if idle := [layer for row, layer in enumerate(layer_ids) if not counts[:, row].any()]:
        advice = "" if model else " If they are dense, give --model."
        notes.append(f"Layers {str(idle)[1:-1]} have no tokens, and were kept as MoE layers.{advice}")
    return Recorded(counts[counts.any(axis=(1, 2))], layer_ids, all(timed), (*trace.notes, *notes))


def parse_list(text: str | None, option: str, least: int = 0) -> list[int]:
    words = [] if text is None else [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) >= least for word in words):
        raise InvalidArgumentError(f"{option} is {text!r}. Give whole numbers, {least} or more, such as 1,2,4.")
    return [int(word) for word in words]


def check_output(output: Path, inputs: Iterable[str | Path | None], model: str | None) -> None:
    from eplb.core import check_writable

    check_writable(output)
    inputs = [*inputs, model, model and Path(model, "config.json")]
    if output.exists() and any(name and os.path.exists(name) and output.samefile(name) for name in inputs):
        raise InvalidArgumentError(f"{output} is also an input, which writing would destroy. Choose another name.")


def choose_format(format: Format | None, output: Path | None, current: str | None = None) -> str:
    """A plan follows the format in use where the name allows it, or the engine could not load its successor."""
    by_suffix = {".yaml": "trtllm", ".yml": "trtllm", ".npy": "omni", ".pt": "sglang"}
    otherwise = current if current in ("sglang", "vllm-ascend") else "eplb"
    return format.value if format else by_suffix.get(output.suffix.lower() if output else "", otherwise)


def format_notes(format: Format | None, target: str) -> list[str]:
    unasked = format is None and target == "eplb"
    return ["The file is in eplb's own format, which no other engine loads. Give --format for yours."] * unasked


def how_to_use(output: Path, placement: "Placement", format: str) -> str | None:
    """What makes the engine load the file."""
    import json
    import shlex

    path = str(output.absolute())
    redundant = placement.layout[0].size - placement.experts
    ascend = json.dumps({"eplb_config": {"expert_map_path": path}})
    return {
        "sglang": f"--init-expert-location {shlex.quote(path)} --ep-num-redundant-experts {redundant}",
        "vllm-ascend": f"--additional-config {shlex.quote(ascend)}",
        "trtllm": f"moe_config: {{load_balancer: {json.dumps(path)}}}",
        "omni": f"pattern_path: {json.dumps(path)}",
    }.get(format)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        err.print(f"note: {note}", soft_wrap=True)
