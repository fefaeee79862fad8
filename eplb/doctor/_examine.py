"""Running the checks on every rank. `progress` gets the machine's description, and then each check's outcome."""

import logging
import os
import platform
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch.distributed as dist

from eplb.doctor import _moves, _routes
from eplb.doctor._fixture import CheckFailedError, NotRunError, Place
from eplb.serving.rank import joined
from eplb.worker import Device, Membership, device_api

Progress = Callable[[dict[str, Any]], None]

_CHECKS: dict[str, Callable[[Place], str]] = {
    "kernels": _routes.kernels,
    "triton": _routes.triton,
    "graph across a commit": _routes.graph,
    "no host sync": _routes.no_sync,
    "moved bytes": _moves.moved_bytes,
    "FRACTAL_NZ weights": _moves.fractal_nz,
    "transfers beside compute": _moves.beside_compute,
    "transfers beside collectives": _moves.beside_collectives,
    "timings": _routes.timings,
}
CHECK_NAMES = tuple(_CHECKS)
_HANG_SECONDS = 90


def _machine(place: Place) -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in ("eplb", "torch", "triton", "torch_npu", "numba"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    api = device_api(place.device)
    return {
        "device_name": api.get_device_name(place.device) if api else platform.machine(),
        "system": platform.platform(),
        "ranks": place.group.size(),
        "versions": versions,
    }


def _outcome(check: Callable[[Place], str], place: Place) -> tuple[bool | None, str]:
    try:
        return True, check(place)
    except NotRunError as reason:
        return None, str(reason)
    except Exception as error:
        found = str(error) if isinstance(error, CheckFailedError) else f"{type(error).__name__}: {error}"
        return False, f"rank {place.group.rank()}: {found[:400]}"


def run_checks(place: Place, progress: Progress, give_up: Callable[[], object]) -> None:
    """`give_up` ends the process when a check hangs, since nothing can interrupt a wait for a device."""
    # These balancers must not join a scheduler that serves real jobs.
    os.environ.pop("EPLB_SCHEDULER", None)
    logging.getLogger("eplb.worker").addFilter(lambda record: "no scheduler" not in record.getMessage())
    membership, tell = Membership(place.group, 2 * _HANG_SECONDS), progress if place.group.rank() == 0 else len

    def hung(name: str) -> None:
        tell({"name": name, "passed": False, "detail": f"it hung for {_HANG_SECONDS} s", "seconds": _HANG_SECONDS})
        give_up()

    tell(_machine(place))
    for name, check in _CHECKS.items():
        # The other ranks wait a little longer, so that rank 0 can say why.
        watchdog = threading.Timer(_HANG_SECONDS + 5 * bool(membership.rank), hung, [name])
        watchdog.daemon, began = True, time.perf_counter()
        watchdog.start()
        try:
            outcomes = membership.gather(_outcome(check, place))
        finally:
            watchdog.cancel()
        passed, detail = min(outcomes, key=lambda outcome: [False, None, True].index(outcome[0]))
        tell({"name": name, "passed": passed, "detail": detail, "seconds": round(time.perf_counter() - began, 2)})


def examine(kind: str, progress: Progress) -> None:
    """One of the ranks that the command started. They meet over gloo, and share one device."""
    place = Place(Device.shared(kind, 0).torch, dist.group.WORLD, kind == "cpu")
    run_checks(place, progress, lambda: os._exit(1))


def examine_under_torchrun(kind: str, progress: Progress, give_up: Callable[[], object]) -> None:
    device = Device.shared(kind, int(os.environ.get("LOCAL_RANK", 0))).torch
    api = device_api(device)
    one_each = not api or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= api.device_count()
    with joined(kind if one_each else "cpu", int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])):
        run_checks(Place(device, dist.group.WORLD, one_each), progress, give_up)
