"""Starting the balancer on an engine."""

import logging
import os
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from eplb.core import InvalidArgumentError, check_choice, check_layout
from eplb.wire import MODES, plan_id
from eplb.worker._balancer import Balancer
from eplb.worker._device import Device, resolve_device
from eplb.worker._engine import Engine
from eplb.worker._regroup import check_can_regroup, gather_pasts, refill
from eplb.worker._selftest import run_self_test
from eplb.worker._settings import AttachOptions
from eplb.worker._slots import REPLICA_RULES, Slots, widths_of
from eplb.worker.agree import Live, Membership, check_target
from eplb.worker.move import SOURCES, copy_slots, make_staging, without_twins
from eplb.worker.native import NativeEngine
from eplb.worker.record import Identity

log = logging.getLogger("eplb.worker")


def _engine_of(model: object, membership: Membership) -> Engine:
    if isinstance(model, Engine):
        return model
    if isinstance(model, nn.Module):
        return NativeEngine(model, membership.rank, membership.size)
    raise InvalidArgumentError(
        f"cannot attach to a {type(model).__name__}. Pass a torch module, or an instance of a subclass of "
        "eplb.worker.Engine that has num_experts, mode and start_layout."
    )


def _check_engine(engine: Engine, ranks: int) -> tuple[np.ndarray, torch.device]:
    """Returns the engine's layout and device."""
    check_choice("mode", engine.mode, MODES)
    layout = check_layout(engine.start_layout, engine.num_experts, allow_twice=True, allow_empty=True).copy()
    if layout.shape[1] != ranks:
        raise InvalidArgumentError(
            f"the engine's layout has {layout.shape[1]} ranks, but the group has {ranks}. "
            "Initialise torch.distributed and pass the expert-parallel `group`."
        )
    devices = set()
    for layer in range(len(layout)):
        if not (weights := engine.weights(layer)):
            raise InvalidArgumentError(f"layer {layer} of the engine has no weights that could move.")
        width = min(layout.shape[2], *map(len, weights.values())) if engine.can_drain else layout.shape[2]
        for name, part in weights.items():
            if len(part) != width or not width:
                raise InvalidArgumentError(
                    f"{name} of layer {layer} holds {len(part)} experts, but a rank has {width or 'some'} slots."
                )
            devices.add(str(part[0].device))
    check_target(layout, engine.num_experts, layout.shape, widths_of(engine), allow_twice=True)
    if len(devices) > 1:
        raise InvalidArgumentError(f"the experts' tensors are on {' and '.join(sorted(devices))}. Use one device.")
    return layout, resolve_device(devices.pop())


def _check_options(counts: dict[str, int], experts: int, ranks: int) -> None:
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise InvalidArgumentError(f"{name} is {value!r}; expected a whole number of 1 or more.")
    if ranks % counts["nodes"] or experts % counts["groups"]:
        raise InvalidArgumentError(
            f"{counts['nodes']} nodes must divide the {ranks} ranks, and "
            f"{counts['groups']} groups the {experts} experts."
        )


def job_and_tls(job: str | None, tls_ca: str | None) -> tuple[str, str | None]:
    """As given, or else from the environment."""
    return job or os.environ.get("EPLB_JOB") or "default", tls_ca or os.environ.get("EPLB_TLS_CA")


def _make_ready(slots: Slots, layout: np.ndarray) -> np.ndarray:
    """Bring the slots into a state from which they can be moved. Returns their layout."""
    slots.agree_on_dispatch()
    slots.match_replicas(layout)
    layout, copies = without_twins(layout, slots.engine.num_experts)
    if copies:
        log.info("%d slots repeated an expert of their own rank, and were given another", len(copies))
        copy_slots(slots.engine, copies, slots.membership, slots.device)
        slots.write_tables(layout)
    slots.staging.open(layout, slots.membership)
    return layout


def attach(
    model: nn.Module | Engine,
    scheduler: str | None = None,
    *,
    auth_key: str | bytes | None = None,
    job: str | None = None,
    tls_ca: str | None = None,
    group: Any = None,
    interval: int = 64,
    vote_every: int = 32,
    source: str = "host",
    staging_bytes: int | None = None,
    checksum: bool = False,
    self_test: Callable[[], object] | None = None,
    nodes: int = 1,
    groups: int = 1,
    timeout: float = 120.0,
    layout: ArrayLike | None = None,
    replicas: str | None = None,
    transfer_group: Any = None,
) -> Balancer:
    """Start balancing `model`. Every rank of the expert-parallel `group` calls it, once the weights are final.

    A rank that joins a running job calls it while the others call `Balancer.regroup`, and is filled by them.

    model          a module whose MoE layers have eplb's dispatcher and collector, or an `Engine`
    scheduler      "host:port". It, `auth_key`, `job` and `tls_ca` default to EPLB_SCHEDULER, EPLB_AUTH_KEY, EPLB_JOB
                   and EPLB_TLS_CA. A scheduler that is not up yet is waited for in the background.
    interval       steps per report
    vote_every     steps between two comparisons of the ranks' step counts; at most `interval`
    source         "host": a copy of all experts that a host's ranks share; "peer": the ranks that hold them
    staging_bytes  device memory for experts on their way in; 256 MiB at most by default
    checksum       verify moved bytes before each commit
    self_test      a function that runs the model on fixed input; experts are shuffled once and outputs compared
    nodes, groups  the nodes that the ranks are on, and the router's expert groups, for the planner
    timeout        seconds after which a wait for another rank is given up
    layout         `[layers, ranks, slots]` to move to before this call returns
    replicas       if two copies of an expert differ: "refuse", "warn" (the default for a module), or "fill" from
                   the first holder
    transfer_group with source="peer": a device group of the same ranks, made for this alone. Experts then go from
                   device to device between two passes, not through host memory
    """
    if not (isinstance(timeout, int | float) and 0 < timeout <= 1e6):
        raise InvalidArgumentError(f"timeout is {timeout!r}; expected seconds, above 0 and at most a million.")
    membership = Membership(group, timeout)
    job, tls_ca = job_and_tls(job, tls_ca)
    address = scheduler or os.environ.get("EPLB_SCHEDULER")
    settings = AttachOptions(address, auth_key, job, tls_ca, interval, vote_every, source, checksum, nodes, groups)
    pasts = gather_pasts(membership, None)
    joining = any(pasts)  # the other ranks are in regroup()

    def inspect() -> tuple[Slots, np.ndarray, np.ndarray | None]:
        engine = _engine_of(model, membership)
        live, place = _check_engine(engine, membership.size)
        if self_test is not None and not callable(self_test):
            raise InvalidArgumentError(f"self_test is {self_test!r}; expected a function that runs the model once.")
        # A newcomer takes the number of nodes from the others.
        counts = {"interval": interval, "vote_every": vote_every, "nodes": 1 if joining else nodes, "groups": groups}
        sizes = {} if staging_bytes is None else {"staging_bytes": staging_bytes}
        _check_options(counts | sizes, engine.num_experts, membership.size)
        rule = replicas or ("warn" if isinstance(engine, NativeEngine) else "refuse")
        check_choice("source", source, SOURCES)
        check_choice("replicas", rule, REPLICA_RULES)
        settings.check_link()
        device = Device(place)
        staging = make_staging(source, engine, device, staging_bytes, checksum, transfer_group)
        slots = Slots(engine, membership, device, staging, rule)
        if joining:
            check_can_regroup(engine)
        return slots, live, None if layout is None or joining else slots.check_layout(layout)

    slots, live, wanted = membership.together(inspect)
    member = secrets.randbits(62)
    if joining:
        start, identity = refill(slots, settings, pasts, Live(live), member)
        slots.unknown[:] = False
    else:
        membership.check_same(
            {
                **settings.shared(slots),
                "nodes": nodes,
                "self_test": self_test is not None,
                "the layout's digest": plan_id(0, live),
                "the digest of the layout to move to": None if wanted is None else plan_id(0, wanted),
            }
        )
        live = _make_ready(slots, live)
        if self_test is not None:
            run_self_test(slots, live, self_test)
        start = Live(live if wanted is None else slots.migrate(live, wanted))
        slots.staging.bytes_moved = 0
        identity = Identity(membership.rank, membership.gather(secrets.randbits(62))[0], nodes, groups, 0, member)
    balancer = Balancer(slots, settings, start, identity)
    if isinstance(slots.engine, NativeEngine):
        slots.engine.belong_to(balancer.lifecycle)
    return balancer
