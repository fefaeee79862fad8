from typing import Annotated, Any, Literal

from typer import Option

from eplb.cli._app import JsonFlag, bench, out, print_json
from eplb.cli._bench_ranks import Device, _on_ranks
from eplb.core import InvalidArgumentError


@bench.command()
def overhead(
    layers: Annotated[int, Option(min=1, help="MoE layers.")] = 58,
    experts: Annotated[int, Option(min=2, help="Experts per layer.")] = 256,
    tokens: Annotated[int, Option(min=1, help="Tokens per step.")] = 128,
    top_k: Annotated[int, Option(min=1, help="Experts per token.")] = 8,
    ranks: Annotated[int, Option(min=1, help="Ranks that vote and report.")] = 2,
    rounds: Annotated[int, Option(min=1, help="Rounds of 64 steps; the median counts.")] = 25,
    mode: Annotated[Literal["a2a", "ag"], Option(help="All-gather has larger routing tables.")] = "a2a",
    device: Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Time counting, routing, votes and reports against one scatter_add_ and one take.

    Example: eplb bench overhead --tokens 256
    """
    if top_k > experts:
        raise InvalidArgumentError(f"--top-k is {top_k}, more than the {experts} experts.")
    shape: dict[str, Any] = {
        "layers": layers,
        "experts": experts,
        "tokens": tokens,
        "top_k": top_k,
        "rounds": rounds,
        "mode": mode,
    }
    result = shape | _on_ranks("eplb.bench._overhead:measure", ranks, device, shape)
    if as_json:
        print_json(result)
        return
    lines = [
        "Per layer and step, at {layers} layers, {experts} experts and {tokens} tokens with top-{top_k}:",
        "  {floor_us:6.1f} us  floor: one scatter_add_ and one take",
        "  {ours_us:6.1f} us  eplb: count, route, vote and report; {ratio_to_floor:.2f} times the floor",
        "  {split_us:6.1f} us  the optional per-step split on {split_ranks} ranks ({split_solver_us:.1f} us to solve)",
    ]
    if ranks > 1:
        megabytes = {name: result[name] / 1e6 for name in ("store_bytes", "private_bytes_added", "pool_bytes")}
        lines += [
            "Staging: {staging_gb_per_s:.1f} GB/s, {staging_to_copy:.0%} of a plain copy's {copy_gb_per_s:.1f} GB/s; "
            "{restaging_to_copy:.0%} for an expert that the rank has staged before.",
            "Compute hides {transfer_hidden:.0%} of a transfer's time (on the CPU both share the rank's one core).",
            "Attaching to {store_bytes:.0f} MB of experts added {private_bytes_added:.0f} MB of private host memory; "
            "the pool is {pool_bytes:.0f} MB.".format(**megabytes),
        ]
    out.print("\n".join(lines).format(**result), soft_wrap=True)
