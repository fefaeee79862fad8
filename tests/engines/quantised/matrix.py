"""Run in an engine's Python: python -m engines.quantised.matrix NAME RESULTS.json [WORDS OF A CASE...]

The judge knows nothing of eplb's walk. After each stage, every tensor that can be reached from a layer or from its
kernel's arguments must equal that of a layer which was freshly loaded in the layout that the tables show.
"""

import json
import logging
import sys
import time
import traceback
import zlib
from functools import cache
from importlib import import_module
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from unittest.mock import NonCallableMock

import numpy as np
import torch
from engines.quantised.cases import NOT_ALLOWED, cases_of
from engines.quantised.checkpoint import MOVED, START
from thread_ranks import on_ranks

from eplb import EplbError
from eplb.worker import attach


def contents(tensor):
    plain = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.data)
    return zlib.crc32(plain.flatten().view(torch.uint8).numpy())


def reachable(thing, path, seen):
    if isinstance(thing, torch.Tensor):
        # Loaders fill these for all ranks' slots, and a rank's own scales are derived from them.
        if not (thing.is_floating_point() and thing.shape[:1] == (START.size,)) and not vars(thing).get("retired"):
            yield path, (thing.dtype, thing.shape, contents(thing))
    elif id(thing) not in seen and not isinstance(
        thing, type | FunctionType | MethodType | ModuleType | NonCallableMock
    ):
        seen[id(thing)] = thing
        if isinstance(thing, list | tuple):
            members = dict(enumerate(thing))
        elif isinstance(thing, dict):
            members = thing
        else:
            names = getattr(type(thing), "__struct_fields__", ())
            members = getattr(thing, "__dict__", {}) | {name: getattr(thing, name) for name in names}
        for name, member in members.items():
            yield from reachable(member, f"{path}.{name}", seen)


def trust_the_list(engine, listed):
    """Take the walk out."""
    engine.weights = lambda _: {f"tensor {index}": part for index, part in enumerate(listed)}
    engine.obstacle = lambda _: ""


def propose_and_wait(balancer, engine, group):
    balancer.look_again()
    balancer.propose(MOVED[None])
    for _ in range(5000):
        engine.passes_started += 1
        balancer.step()
        status = balancer.status()
        waiting = torch.tensor([int(not (status["plans_committed"] or status["last_error"]))])
        group.allreduce([waiting]).wait()
        if not waiting:
            return
        time.sleep(0.001)
    raise TimeoutError("the plan was neither committed nor refused")


def handed(kind, case, layers):
    """By rank and path, each tensor of a layer and of its kernel's arguments."""
    things = [{"layer": layer, "kernel": kind.run_pass(case, layer, rank)} for rank, layer in enumerate(layers)]
    return dict(reachable(things, "ranks", {}))


@cache
def freshly_loaded(kind, case, held, **options):
    return handed(kind, case, kind.build(case, np.reshape(held, START.shape), **options))


def run_stage(kind, case, stage, *, walk=True):
    options = {"reloaded": True} if stage == "reload" else {}
    layers = kind.build(case, START, spare_slots=stage != "fill", **options)
    engines = [kind.engine_of(layer, rank) for rank, layer in enumerate(layers)]
    for engine, layer in zip(engines, layers, strict=True) if not walk else ():
        trust_the_list(engine, kind.listed(layer))
    layout = MOVED[None] if stage == "saved layout" else None

    def start(group):
        settings = {"replicas": "fill", "layout": layout, "vote_every": 2, "timeout": 60}
        return attach(engines[group.rank()], group=group, **settings)

    try:
        balancers = on_ranks(len(layers), start)
    except EplbError as error:
        return {"stopped": str(error)}
    try:
        for rank, layer in enumerate(layers):
            kind.run_pass(case, layer, rank)
        if stage in ("move", "reload"):
            on_ranks(len(layers), lambda group: propose_and_wait(balancers[group.rank()], engines[group.rank()], group))
        (error,) = {balancer.status()["last_error"] for balancer in balancers}
    finally:
        on_ranks(len(layers), lambda group: balancers[group.rank()].close())

    (reached,) = engines[0].layout
    served, fresh = handed(kind, case, layers), freshly_loaded(kind, case, tuple(reached.flat), **options)
    wrong = [path for path in served.keys() | fresh.keys() if served.get(path) != fresh.get(path)]
    moved = np.array_equal(np.sort(reached), np.sort(MOVED))
    return {"wrong": sorted(wrong), "compared": len(fresh), "moved": moved, "error": error}


def run_case(kind, case):
    try:
        found = {stage: run_stage(kind, case, stage) for stage in kind.stages(case)}
        if case.list_fails:
            found["list alone"] = run_stage(kind, case, case.list_fails, walk=False)
    except Exception as error:
        return {"not allowed": str(error)} if NOT_ALLOWED in str(error) else {"failure": traceback.format_exc()}
    return found


def main(name, results, *words):
    kind = import_module(f"engines.quantised.in_{name.partition('-')[0]}")
    logging.disable(logging.ERROR)
    torch.use_deterministic_algorithms(True)  # so that memory which is never written compares equal
    chosen = [case for case in cases_of(name) if all(word in str(case) for word in words)]
    Path(results).write_text(json.dumps({str(case): run_case(kind, case) for case in chosen}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
