import os
import sys
from typing import Annotated, Any, Literal

from typer import Exit, Option

from eplb.cli._app import JsonFlag, app, err, out, print_json
from eplb.core import EplbError, RankError


def _report(device: str, events: list[dict[str, Any]], names: tuple[str, ...], crash: str) -> dict[str, Any]:
    machine, *outcomes = events or [{}]
    unreached = list(names[len(outcomes) :])
    if crash and unreached and not (outcomes and "hung" in outcomes[-1]["detail"]):
        outcomes.append({"name": unreached.pop(0), "passed": False, "detail": crash[-600:], "seconds": 0})
    checks = [outcome for outcome in outcomes if outcome["passed"] is not None]
    not_run = [{"name": outcome["name"], "reason": outcome["detail"]} for outcome in outcomes if outcome not in checks]
    not_run += [{"name": name, "reason": "an earlier check ended the run"} for name in unreached]
    passed = not crash and all(check["passed"] for check in checks)
    return {"device": device, **machine, "passed": passed, "checks": checks, "not_run": not_run}


def _show(report: dict[str, Any]) -> None:
    lines = [f"eplb doctor --device {report['device']}"]
    if "versions" in report:
        lines.append("{device_name}, {ranks} ranks, {system}".format(**report))
        lines.append(", ".join(f"{name} {number}" for name, number in report["versions"].items()))
    lines += [f"{'passed' if c['passed'] else 'FAILED':8} {c['name']}: {c['detail']}" for c in report["checks"]]
    lines += [f"not run  {check['name']}: {check['reason']}" for check in report["not_run"]]
    passed = sum(check["passed"] for check in report["checks"])
    lines.append(f"{passed} passed, {len(report['checks']) - passed} failed, {len(report['not_run'])} not run")
    out.print("\n".join(lines), soft_wrap=True)


@app.command()
def doctor(
    device: Annotated[
        Literal["cpu", "cuda", "npu"], Option(help="Two ranks share the first one; under torchrun each has its own.")
    ] = "cpu",
    as_json: JsonFlag = False,
) -> None:
    """Check that counting, routing, graphs and moving experts work on this machine. Exits 1 if a check fails.

    Example: eplb doctor --device cuda
    """
    from eplb.doctor import CHECK_NAMES, examine_under_torchrun
    from eplb.serving import RankProcesses
    from eplb.worker import resolve_device

    resolve_device(device)
    events: list[dict[str, Any]] = []
    under_torchrun = {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()

    def conclude(crash: str = "") -> bool:
        report = _report(device, events, CHECK_NAMES, crash)
        if not under_torchrun or os.environ["RANK"] == "0":
            (print_json if as_json else _show)(report)
            sys.stdout.flush()
        return bool(report["passed"])

    def give_up() -> None:
        conclude("a check hung")
        os._exit(1)

    crash = ""
    try:
        if under_torchrun:
            examine_under_torchrun(device, events.append, give_up)
        else:
            with err.status("checking"), RankProcesses(2, "cpu") as ranks:
                ranks.run("eplb.doctor:examine", {"kind": device}, events.append)
    except EplbError as error:
        if not events and not isinstance(error, RankError):
            raise
        crash = str(error)
    if not conclude(crash):
        raise Exit(1)
