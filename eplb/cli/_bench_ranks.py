from typing import Annotated, Any, Literal

from typer import Option

from eplb.cli._app import JsonFlag, bench, err, out, print_json
from eplb.core import InvalidArgumentError

Device = Annotated[Literal["cpu", "cuda", "npu"], Option(help="One device for each rank.")]


def _on_ranks(entry: str, ranks: int, device: str, arguments: dict[str, Any]) -> dict[str, Any]:
    from eplb.scheduler import start_scheduler
    from eplb.serving import RankProcesses

    with err.status("measuring"), RankProcesses(ranks, device) as processes, start_scheduler() as scheduler:
        link = {"kind": device, "scheduler": scheduler.address, "key": scheduler.auth_key}
        return {"ranks": ranks, "device": device, **processes.run(entry, arguments | link, lambda event: None)[0]}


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


@bench.command()
def speedup(
    ranks: Annotated[int, Option(min=2, help="Rank processes, one core each if there are enough.")] = 2,
    steps: Annotated[int, Option(min=3, help="Steps of each run; the load shifts twice.")] = 120,
    width: Annotated[int, Option(min=1, help="An expert's inner width; more is more compute-bound.")] = 2048,
    device: Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Compare throughput with and without balancing, on a load of 3 to 1 that shifts, and on an even one.

    Example: eplb bench speedup --ranks 2
    """
    result = _on_ranks("eplb.bench._speedup:measure", ranks, device, {"steps": steps, "width": width})
    if as_json:
        print_json(result)
        return
    lines = [
        "Throughput against no balancing on {ranks} ranks, by {measured_as}:",
        "  {speedup:.2f} times on a shifting load of 3 to 1, with {plans_committed} plans",
        "  {ideal_speedup:.2f} times is what perfect balance would give; this is {share_of_ideal:.0%} of it",
        "  {even_speedup:.2f} times on even traffic, with {even_plans_committed} plans",
    ]
    if result["commit_step_to_median"] is not None:
        lines.append(
            "A step with a commit takes {commit_step_to_median:.2f} times the median step; "
            "the slowest took {slowest_commit_step_to_median:.2f}."
        )
    out.print("\n".join(lines).format(**result), soft_wrap=True)
