from typing import Annotated, Any, Literal

from typer import Option

from eplb.cli._app import JsonFlag, bench, err, out, print_json

Device = Annotated[Literal["cpu", "cuda", "npu"], Option(help="One device for each rank.")]


def _on_ranks(entry: str, ranks: int, device: str, arguments: dict[str, Any]) -> dict[str, Any]:
    from eplb.scheduler import start_scheduler
    from eplb.serving import RankProcesses

    with err.status("measuring"), RankProcesses(ranks, device) as processes, start_scheduler() as scheduler:
        link = {"kind": device, "scheduler": scheduler.address, "key": scheduler.auth_key}
        return {"ranks": ranks, "device": device, **processes.run(entry, arguments | link, lambda event: None)[0]}


@bench.command()
def speedup(
    ranks: Annotated[int, Option(min=2, help="Rank processes, one core each if there are enough.")] = 2,
    steps: Annotated[int, Option(min=3, help="Steps on the uneven load, which shifts after each third.")] = 600,
    width: Annotated[int, Option(min=1, help="An expert's inner width; more is more compute-bound.")] = 512,
    device: Device = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Compare throughput with and without balancing, on a load of 3 to 1 that shifts, and on an even one.

    The balanced side runs at attach's defaults, so its first plan comes after 64 steps.

    Example: eplb bench speedup --ranks 2
    """
    result = _on_ranks("eplb.bench._speedup:measure", ranks, device, {"steps": steps, "width": width})
    if as_json:
        print_json(result)
        return
    lines = [
        "Throughput against no balancing on {ranks} ranks, by {measured_as}:",
        "  {speedup:.2f} times on a load of 3 to 1 that shifts every {steps_between_shifts} steps, "
        "with {plans_committed} plans",
        "  {ideal_speedup:.2f} times is what perfect balance would give; this is {share_of_ideal:.0%} of it",
        "  {even_speedup:.2f} times on even traffic, with {even_plans_committed} plans",
    ]
    if result["commit_step_to_median"] is not None:
        lines.append(
            "A step with a commit takes {commit_step_to_median:.2f} times the median step; "
            "the slowest took {slowest_commit_step_to_median:.2f}."
        )
    out.print("\n".join(lines).format(**result), soft_wrap=True)
