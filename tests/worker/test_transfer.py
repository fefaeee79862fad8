"""Moved experts arrive whole, from either source."""

import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
from thread_ranks import Engine, on_ranks
from torch import nn

from eplb import EplbError
from eplb.worker import (
    Device,
    DynamicDispatcher,
    ExpertLoadCollector,
    Health,
    Membership,
    Migration,
    MoveOptions,
    RowFormat,
    Staging,
    _memory,
    _staging,
)
from eplb.worker.native import NativeEngine

SOURCES = pytest.mark.parametrize("source", ["host", "peer"])


def quantised_experts():
    def bits(*shape):
        return torch.randint(256, shape, dtype=torch.uint8, generator=generator)

    generator = torch.Generator().manual_seed(0)
    return {
        "int8": bits(8, 5, 3).view(torch.int8),
        "float8": bits(8, 7, 3).view(torch.float8_e4m3fn),
        "bfloat16": bits(8, 3, 6).view(torch.bfloat16),
        "scale": torch.rand(8, generator=generator),
        "int4": bits(8, 4).view(torch.int4),
        "mask": bits(8, 3) > 99,
    }


class Quantised(Engine):
    """Holds its slots transposed and strided, and checks them bit for bit."""

    def __init__(self, group):
        super().__init__(group, layers=1)
        self.tensors, layout = quantised_experts(), self.layout[0]
        slots = {
            name: whole[layout[self.rank]] for name, whole in self.tensors.items() if name not in ("float8", "int4")
        }
        slots["int4"] = [
            row.clone().view(torch.int4) for row in self.tensors["int4"].view(torch.uint8)[layout[self.rank]]
        ]
        slots["float8"] = self.tensors["float8"].view(torch.uint8)[layout[self.rank]].view(torch.float8_e4m3fn)
        slots["float8"] = slots["float8"].mT.contiguous().mT
        slots["int8"] = slots["int8"].repeat_interleave(2, dim=2)[..., ::2]
        self.layers[0] = nn.Module()
        self.layers[0].dispatcher = DynamicDispatcher(slots, layout, num_experts=8, rank=self.rank)
        self.layers[0].expert_load_collector = ExpertLoadCollector(8)

    def forward(self):
        self.meet()
        for name, slots in self.layers[0].dispatcher.weights.items():
            held = self.tensors[name].view(torch.uint8).view(8, -1)[self.layout[0, self.rank]]
            slots = torch.stack([slot.view(torch.uint8) for slot in slots]) if name == "int4" else slots
            assert torch.equal(slots.contiguous().view(torch.uint8).view(len(slots), -1), held), name


@SOURCES
def test_any_dtype_and_stride_moves_bit_for_bit_with_its_scales(source):
    def body(group):
        engine = Quantised(group)
        with engine.attach(source=source, checksum=True):
            for plans in (1, 2):
                engine.send(engine.plan(plans))
                engine.serve_until(plans)
                engine()
        for name, whole in engine.tensors.items():
            engine.layers[0].dispatcher.load(name, whole)
        engine()

    on_ranks(3, body)


@SOURCES
def test_ranks_on_several_hosts_get_experts_that_their_host_never_held(source, monkeypatch):
    host = threading.local()
    monkeypatch.setattr(_memory, "host_name", lambda: host.name)

    def body(group):
        host.name = "aab"[group.rank()]
        engine = Engine(group, experts=9)
        with engine.attach(source=source, checksum=True):
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine()

    on_ranks(3, body)


@pytest.mark.parametrize("on_one_host", [True, False])
def test_damaged_bytes_are_never_committed_and_the_next_plan_is(on_one_host, monkeypatch):
    monkeypatch.setattr(_memory, "host_name", lambda: str(on_one_host or threading.get_ident()))

    def body(group):
        engine = Engine(group)
        with engine.attach(checksum=on_one_host) as balancer:
            staging = balancer._staging

            def damage_once(arriving):
                del staging._verify
                staging._pool[0, 5] ^= 1
                staging._verify(arriving)

            if engine.rank:
                staging._verify = damage_once
            engine.send(engine.plan(1))
            while "wrong checksum" not in balancer._slots.membership.gather(balancer.status()["last_error"])[1]:
                engine.serve(1)
            assert balancer.status()["version"] == 0
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine()

    on_ranks(2, body)


def test_another_experts_intact_bytes_fail_the_checksum():
    form = RowFormat({"w": torch.zeros(2, 4)})
    row = torch.ones(form.size, dtype=torch.uint8)
    assert not torch.equal(form.checksum(row, 1), form.checksum(row, 2))


def staging_of(engine):
    native = NativeEngine(engine, engine.rank, engine.group.size())
    staging = Staging(native, Device(torch.device("cpu")), MoveOptions(), Health())
    staging.link(Membership(engine.group, 60))
    return staging


def test_staging_that_is_never_committed_does_not_make_moves_look_dear(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(_staging, "time", SimpleNamespace(perf_counter=lambda: next(clock.ticks)))

    def body(group, dropped):
        clock.ticks, engine = itertools.count(), Engine(group)
        staging = staging_of(engine)
        for _ in range(dropped + 1):
            migration = Migration(engine.layout, 8, engine.rank, staging, wake=lambda: None)
            migration.propose(0, engine.plan(1))
            migration.advance()
        staging.receive(migration._commit)
        assert staging.transfer_seconds == 0
        staging.apply(migration._commit)
        return staging.transfer_seconds

    assert on_ranks(2, lambda group: body(group, 20)) == on_ranks(2, lambda group: body(group, 0)) != [0, 0]


def test_the_pool_the_bytes_and_the_time_per_expert_are_counted_exactly(monkeypatch):
    clock = threading.local()
    monkeypatch.setattr(_staging, "time", SimpleNamespace(perf_counter=lambda: next(clock.ticks)))

    def body(group):
        clock.ticks, engine = itertools.count(), Engine(group)
        staging = staging_of(engine)
        assert staging.capacity == 3 * 5  # no more than the rank's slots
        migration = Migration(engine.layout, 8, engine.rank, staging, wake=lambda: None)
        migration.propose(0, engine.plan(1))
        migration.advance()
        staging.receive(migration._commit)
        staging.apply(migration._commit)
        arrived = len(migration._commit.arriving)
        assert staging.bytes_moved == arrived * (8 * 8 + 4 * 8) * 4
        assert staging.transfer_seconds == 3 / arrived  # a tick each to pack, to fetch and to apply

    on_ranks(2, body)


def test_an_exchange_that_cannot_start_costs_the_plan_and_no_pass(monkeypatch):
    def refuse(*_):
        raise RuntimeError("connection closed by peer")

    def body(group):
        engine = Engine(group)
        with engine.attach(source="peer") as balancer:
            engine.send(engine.plan(1))
            while not all(balancer._slots.membership.gather("closed by peer" in balancer.status()["last_error"])):
                engine.serve(1)
            return balancer.status()["version"]

    monkeypatch.setattr(_staging, "start_exchange", refuse)
    assert on_ranks(2, body) == [0, 0]


def test_transfers_between_ranks_start_only_on_the_forward_thread(monkeypatch):
    starters, start = [], _staging.start_exchange
    monkeypatch.setattr(_staging, "start_exchange", lambda *a: starters.append(threading.get_ident()) or start(*a))

    def body(group):
        engine = Engine(group)
        with engine.attach(source="peer"):
            engine.send(engine.plan(1))
            engine.serve_until(1)
        return threading.get_ident()

    assert set(on_ranks(2, body)) == set(starters)


def test_weights_repacked_on_one_rank_stop_a_plan_not_the_model():
    def body(group):
        engine = Engine(group)
        with engine.attach() as balancer:
            if engine.rank:
                engine.layers[0].dispatcher.state.owner["scale"] = torch.ones(5)
            engine.send(engine.plan(1))
            while "differ in the tensors of layer 0" not in balancer.status()["last_error"]:
                engine.serve(1)
            engine.serve(4)
            return balancer.status()["version"]

    assert on_ranks(2, body) == [0, 0]


@SOURCES
@pytest.mark.parametrize("registered", [True, False])
def test_self_test_names_the_layer_whose_state_stays_behind(source, registered):
    def body(group):
        engine = Engine(group, experts=12)
        start = engine.layout
        if not registered:
            del engine.layers[1].dispatcher.state.owner["down"]
        try:
            engine.attach(
                source=source,
                staging_bytes=1800,
                self_test=lambda: engine(generator=torch.Generator().manual_seed(0), check=False),
            ).close()
            outcome = f"passed at version {engine.balancer.status()['version']}"
        except EplbError as error:
            outcome = str(error)
        assert (engine.layout == start).all()
        engine()
        return outcome

    for outcome in on_ranks(3, body):
        assert ("passed at version 0" if registered else "layer 'layers.1' gave another output") in outcome
