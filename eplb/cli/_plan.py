import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from eplb.cli import _loads as shared
from eplb.cli._app import JsonFlag, app, out, print_json
from eplb.core import InvalidArgumentError, ModelShape, slots_per_rank

if TYPE_CHECKING:
    from eplb.formats import Placement


def _with_current(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Moves, with --current", **more)


def _rule(help: str, **more: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Ranks and experts", **more)


@app.command()
def plan(
    loads: shared.Loads,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Expert-parallel ranks.", show_default="from --current")
    ] = None,
    spare_slots: Annotated[
        int | None, typer.Option(min=0, help="Slots for replicas, per rank.", show_default="from --current, or 0")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The file to write; without it, only the figures are shown.")
    ] = None,
    format: shared.OutputFormat = None,
    current: Annotated[
        Path | None, typer.Option(help="The placement in use, in any format. The plan moves few of its experts.")
    ] = None,
    nodes: shared.Nodes = 1,
    groups: shared.Groups = None,
    max_moves: Annotated[int | None, _with_current("Moves in all layers together.", min=0)] = None,
    max_moves_per_rank: Annotated[int | None, _with_current("Experts that may arrive on one rank.", min=0)] = None,
    min_gain: Annotated[float | None, _with_current("Keep the placement unless balance rises by this much.")] = None,
    move_cost: Annotated[float | None, _with_current("The price of a move. Higher moves fewer experts.")] = None,
    cross_node_cost: Annotated[
        float | None, _with_current("How many times as much a move between nodes costs.")
    ] = None,
    group_locality: Annotated[
        bool | None, _rule("Keep each group on one node.", show_default="when groups divide among nodes")
    ] = None,
    pin: Annotated[
        list[str] | None,
        _rule("Keep an expert on these ranks: 7=0,1 or 3:7=all. May be repeated.", metavar="[LAYER:]EXPERT=RANKS"),
    ] = None,
    rank_speed: Annotated[str | None, _rule("Each rank's relative speed, such as 1,1,0.8,1.", metavar="X,X")] = None,
    wake_cost: Annotated[float | None, _rule("The time to read an expert's weights, in tokens.")] = None,
    down_ranks: Annotated[str | None, _rule("Ranks that get no experts. For omni only.", metavar="N,N")] = None,
    spare_budget: Annotated[
        int | None, _rule("A rank's spare slots in all layers, each taking up to --spare-slots. For omni only.", min=0)
    ] = None,
    model: shared.Model = None,
    dense_layers: shared.DenseLayers = None,
    experts: shared.Experts = None,
    tokens_per_step: shared.TokensPerStep = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a placement from recorded load, in the format that your engine reads.

    Example: eplb plan sample:granite --ranks 8 --spare-slots 1 --format sglang -o plan.json
    """
    from eplb.formats import Placement, write_placement

    limits = {"max_moves": max_moves, "max_moves_per_rank": max_moves_per_rank, "min_gain": min_gain}
    options = _given(**limits, move_cost=move_cost, cross_node_cost=cross_node_cost)
    if options and current is None:
        raise InvalidArgumentError(f"--{next(iter(options)).replace('_', '-')} needs --current, the placement in use.")
    target = shared.choose_format(format, output)
    if output and target != "omni" and (down_ranks or spare_budget is not None):
        raise InvalidArgumentError(
            f"--down-ranks and --spare-budget leave slots empty, which {target} cannot express. Use --format omni."
        )
    if output is not None:
        shared.check_output(output, loads, model)
    shape = shared.open_model(model, dense_layers)
    recorded = shared.read_loads(loads, shape, dense_layers, experts, tokens_per_step)
    steps, layers, experts = recorded.counts.shape
    layer_ids = recorded.layer_ids if shape or dense_layers is not None or recorded.layer_ids[0] else None
    start = None
    if current is not None:
        in_use = _read_current(current, recorded, shape, ranks, spare_slots)
        start, target = in_use.layout, shared.choose_format(format, output, in_use.format)
        if layer_ids is None and in_use.layer_ids != recorded.layer_ids:
            layer_ids = in_use.layer_ids
        _, ranks, slots = start.shape
    elif ranks is not None:
        slots = slots_per_rank(experts, ranks, spare_slots or 0)
    else:
        raise InvalidArgumentError("the number of ranks is missing. Give --ranks.")

    from eplb.planner import Planner, resolve

    if spare_budget is not None:
        spare = slots - slots_per_rank(experts, ranks, 0)
        if spare_budget > layers * spare:
            raise InvalidArgumentError(
                f"--spare-budget is {spare_budget}, but {layers} layers take up to {spare} each. Raise --spare-slots."
            )
        options["slot_budget"] = layers * (slots - spare) + spare_budget
    options |= _given(
        group_locality=group_locality,
        pinned=_pins(pin or [], layer_ids or recorded.layer_ids),
        rank_speed=_speeds(rank_speed),
        down_ranks=shared.parse_list(down_ranks, "--down-ranks"),
        wake_cost=wake_cost,
    )
    planner = Planner(ranks, slots, nodes, groups or (shape.groups if shape else 1), **options)
    result = planner.plan(recorded.counts, start)
    placement = Placement(result.layout, layer_ids)
    notes = list(recorded.notes)
    if local := resolve(planner, layers, experts).local:
        notes.append("Keeping each router group on one node limits balance. --no-group-locality frees them.")
    if output:
        notes += [*write_placement(output, placement, target, shape), *shared.format_notes(format, target)]
    usage = shared.how_to_use(output, placement, target) if output else None
    shared.print_notes(notes)
    if as_json:
        print_json(
            {
                "balance_before": result.balance_before,
                "balance_after": result.balance_after,
                "balance_bound": result.balance_bound,
                "moves": None if start is None else result.moves,
                "steps": steps,
                "layers": layers,
                "dense_layers": placement.positions[0],
                "experts": experts,
                "ranks": ranks,
                "slots_per_rank": slots,
                "redundant_experts": ranks * slots - experts,
                "format": target if output else None,
                "output": str(output) if output else None,
                "usage": usage,
                "notes": notes,
            }
        )
        return
    lines = [
        f"{layers} MoE layers of {experts} experts, on {ranks} ranks of {slots} slots.",
        f"Balance on this load: {result.balance_before:.3f} before, {result.balance_after:.3f} after, "
        f"at best {result.balance_bound:.3f}{' with each group on one node' * local}. "
        "`eplb advise` scores on steps that a plan has not seen.",
        start is not None and f"Moves: {result.moves} of {start.size} slots.",
        f"Wrote {output} ({target})." if output else "Nothing was written: give -o FILE.",
        usage and f"Load it with: {usage}",
    ]
    out.print("\n".join(line for line in lines if isinstance(line, str)), soft_wrap=True)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _speeds(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.split(",")]
    except ValueError as error:
        raise InvalidArgumentError(f"--rank-speed is {text!r}. Give a number for each rank, such as 1,0.8.") from error


def _pins(texts: list[str], layer_ids: tuple[int, ...]) -> dict[int | tuple[int, int], list[int] | str]:
    pins: dict[int | tuple[int, int], list[int] | str] = {}
    for text in texts:
        match = re.fullmatch(r"(?:(\d{1,9}):)?(\d{1,9})=(.+)", text)
        if match is None or (match[1] and int(match[1]) not in layer_ids):
            raise InvalidArgumentError(
                f"--pin is {text!r}. Write EXPERT=RANKS or LAYER:EXPERT=RANKS, such as 7=0,1 or {layer_ids[0]}:7=all; "
                f"the MoE layers run from {layer_ids[0]} to {layer_ids[-1]}."
            )
        key = (layer_ids.index(int(match[1])), int(match[2])) if match[1] else int(match[2])
        if key in pins:
            raise InvalidArgumentError(f"--pin names {text.partition('=')[0]} twice. List its ranks once, such as 0,1.")
        pins[key] = "all" if match[3].lower() == "all" else shared.parse_list(match[3], "a rank of --pin")
    return pins


def _read_current(
    path: Path, recorded: shared.Recorded, model: ModelShape | None, ranks: int | None, spare_slots: int | None
) -> "Placement":
    from eplb.formats import FLAT_FORMATS, read_placement

    placement = read_placement(path, ranks, recorded.layer_ids[0], model)
    if ranks is None and placement.format in FLAT_FORMATS:
        raise InvalidArgumentError(f"a {placement.format} file does not say how many ranks there are. Give --ranks.")
    layers, ranks, slots = placement.layout.shape
    if (layers, placement.experts) != recorded.counts.shape[1:]:
        raise InvalidArgumentError(
            f"{path} has {layers} MoE layers of {placement.experts} experts, but the load has "
            f"{recorded.counts.shape[1]} of {recorded.counts.shape[2]}. "
            "Give files of one model, and --dense-layers or --model if only one of them counts dense layers."
        )
    spare = slots - slots_per_rank(placement.experts, ranks, 0)
    if spare_slots not in (None, spare):
        raise InvalidArgumentError(
            f"{path} has {spare} spare slots per rank, not {spare_slots}. "
            "Leave out --spare-slots, or leave out --current to plan for another shape."
        )
    return placement
