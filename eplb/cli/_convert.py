from pathlib import Path
from typing import Annotated

import typer

from eplb.cli import _loads as shared
from eplb.cli._app import JsonFlag, app, out, print_json
from eplb.core import InvalidArgumentError


@app.command()
def convert(
    source: Annotated[Path, typer.Argument(metavar="PLACEMENT", help="A placement in any format.", show_default=False)],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.", show_default=False)],
    format: shared.OutputFormat = None,
    ranks: Annotated[int | None, typer.Option(min=1, help="Ranks, which sglang and trtllm files do not state.")] = None,
    dense_layers: shared.DenseLayers = None,
    model: shared.Model = None,
    ascend_release: shared.AscendOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a placement in another engine's format.

    Example: eplb convert plan.json --ranks 32 --dense-layers 3 --format vllm-ascend -o expert_map.json
    """
    from eplb.formats import FLAT_FORMATS, ascend_notes, how_to_load, read_placement, write_placement

    target = shared.choose_format(format, output, "vllm-ascend" if ascend_release else None)
    ascend = shared.choose_ascend(ascend_release, None, target)
    shared.check_output(output, [source], model)
    shape = shared.open_model(model, dense_layers)
    placement = read_placement(source, ranks, dense_layers, shape)
    ranks_known = ranks is not None or placement.format not in FLAT_FORMATS
    if not ranks_known and target not in FLAT_FORMATS:
        raise InvalidArgumentError(
            f"{target} lists the experts of each rank, and a {placement.format} file does not say how many ranks "
            "there are. Give --ranks."
        )
    layers, ranks, slots = placement.layout.shape
    notes = [*placement.notes, *write_placement(output, placement, target, shape, ascend)]
    notes += shared.format_notes(format, target)
    notes += ascend_notes(ascend, ranks * slots - placement.experts, target) if ascend else []
    shared.print_notes(notes)
    usage = how_to_load(output, placement, target, ascend=ascend)
    if as_json:
        sizes = {"layers": layers, "experts": placement.experts, "ranks": ranks if ranks_known else None}
        files = {"source_format": placement.format, "format": target, "output": str(output)}
        print_json({**files, **sizes, "slots_per_layer": ranks * slots, "usage": usage, "notes": notes})
        return
    out.print(
        f"Wrote {output} ({target}, from {placement.format}): {layers} MoE layers, "
        f"{placement.experts} experts in {ranks * slots} slots." + f"\nLoad it with: {usage}",
        soft_wrap=True,
    )
