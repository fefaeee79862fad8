from typing import Annotated, Any, Literal

from typer import Option

from eplb.cli._app import JsonFlag, bench, err, out, print_json
from eplb.core import InvalidArgumentError


@bench.command()
def overhead(
    layers: Annotated[int, Option(min=1, help="MoE layers.")] = 58,
    experts: Annotated[int, Option(min=2, help="Experts per layer.")] = 256,
    tokens: Annotated[int, Option(min=1, help="Mean tokens per step.")] = 128,
    top_k: Annotated[int, Option(min=1, help="Experts per token.")] = 8,
    ranks: Annotated[int, Option(min=1, help="Ranks that vote and report.")] = 2,
    rounds: Annotated[int, Option(min=1, help="Rounds of 64 steps; the median counts.")] = 25,
    mode: Annotated[Literal["a2a", "ag"], Option(help="All-gather has larger routing tables.")] = "a2a",
    device: Annotated[Literal["cpu", "cuda", "npu"], Option(help="Ranks share devices if there are too few.")] = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Time counting, routing, votes and reports against one scatter_add_ and one take.

    Example: eplb bench overhead --tokens 256
    """
    from eplb.scheduler import start_scheduler
    from eplb.serving import RankProcesses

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
    # The ranks meet over gloo, which lets them share a device.
    with err.status("measuring"), RankProcesses(ranks, "cpu") as processes, start_scheduler() as scheduler:
        link = {"kind": device, "scheduler": scheduler.address, "key": scheduler.auth_key}
        measured = processes.run("eplb.bench._overhead:measure", shape | link, lambda event: None)[0]
    result = shape | {"ranks": ranks, "device": device} | measured
    if as_json:
        print_json(result)
        return
    lines = [
        "Per layer and step, at {layers} layers, {experts} experts and top-{top_k}.",
        "Batches vary around {tokens} tokens, and an eighth of each is masked as padding.",
        "  {floor_us:6.1f} us  floor: one scatter_add_ and one take, with no mask",
        "  {ours_us:6.1f} us  eplb: count, route, vote and report; {ratio_to_floor:.2f} times the floor",
        "  {two_calls_us:6.1f} us  the same with collect and route as two calls; {two_calls_ratio_to_floor:.2f} times",
        "  {level_us:6.1f} us  count and route with level dispatch on {split_ranks} ranks",
        "  {split_us:6.1f} us  added by the layer's split on {split_ranks} ranks ({split_solver_us:.1f} us to solve)",
        ("Launches" if device == "cuda" else "Launches in plain torch")
        + ": {launches}, and {level_launches} with level.",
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
