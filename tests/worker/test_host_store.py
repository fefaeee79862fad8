"""The host copy: kept only where it fits, and never the source of old or missing weights."""

import logging
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from slot_engine import SlotEngine
from thread_ranks import Engine, make_group, on_ranks

from eplb import EplbError, LayoutError
from eplb.core import TransferError
from eplb.worker import HostStore, Membership, RowFormat, _host_store, _memory, _slots


def small(group, **options):
    return Engine(group, **{"layers": 2, "dispatch": "static", **options})


def holds_its_experts(engine):
    rank = engine.balancer.status()["rank"]
    pairs = zip(engine.layers, engine.whole, strict=True)
    return all(
        layer.dispatcher.weights["down"].equal(whole.down[layer.dispatcher.layout[rank]]) for layer, whole in pairs
    )


def reload(engine):
    with engine.balancer.paused():
        for layer, whole in zip(engine.layers, engine.whole, strict=True):
            layer.dispatcher.load("down", whole.down.mul_(-2))


@pytest.fixture
def free_bytes(monkeypatch):
    return lambda size: monkeypatch.setattr(_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=size))


@pytest.fixture
def hosts(monkeypatch):
    """Each thread sets its `name`."""
    host = threading.local()
    monkeypatch.setattr(_memory, "host_name", lambda: host.name)
    return host


def test_a_model_that_does_not_fit_attaches_without_a_copy_and_balances(free_bytes, caplog):
    def body(group):
        engine = small(group)
        with pytest.raises(EplbError, match=r"host copy of the experts needs .* in this machine"):
            engine.attach(source="host")
        with engine.attach() as balancer:
            engine.send(engine.plan(1))
            engine.serve_until(1)
            return balancer._staging.store

    free_bytes(1000)
    assert on_ranks(2, body) == [None, None]
    assert caplog.text.count("keeps no host copy") == 1


@pytest.mark.parametrize(("make", "kept"), [(small, True), (SlotEngine, False)])
def test_only_an_engine_that_can_lose_a_rank_gets_a_copy_and_the_log_has_its_size(make, kept, caplog):
    def body(group):
        with make(group).attach() as balancer:
            return balancer._staging.store is not None

    with caplog.at_level(logging.INFO, "eplb"):
        assert on_ranks(2, body) == [kept] * 2
    assert f"keeps {'a' if kept else 'no'} host copy" in caplog.text and "e-06 GB" in caplog.text


def test_stores_of_ranks_in_separate_containers_add_up_against_their_machine(free_bytes, hosts):
    def body(group):
        hosts.name = str(group.rank())
        with small(group).attach(source="host") as balancer:
            return balancer._staging.store.size

    free_bytes(1.5 * on_ranks(2, body)[0])
    with pytest.raises(EplbError, match="in this machine"):
        on_ranks(2, body)


@pytest.mark.parametrize(
    ("own", "folder", "limit", "usage", "cache"),
    [
        ("0::/pod/rank", "pod", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/hidden", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_cgroup_has_room_for_its_limit_less_its_usage_but_for_page_cache(
    own, folder, limit, usage, cache, tmp_path, monkeypatch
):
    (tmp_path / folder).mkdir()
    (tmp_path / "own").write_text(own)
    for name, text in {limit: "1000", usage: "900", "memory.stat": f"anon 600\n{cache} 300"}.items():
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_memory, "_OWN_CGROUP", tmp_path / "own")
    assert [bool(_memory.lack_of_room(size, Membership(None, 60))) for size in (400, 401)] == [False, True]


@pytest.mark.parametrize(
    ("policy", "allowed", "kilobytes"), [("bind:1", "0-2", 20), ("bind=static:0,2", "0-2", 40), ("default", "1-2", 50)]
)
def test_a_rank_that_is_bound_to_numa_nodes_has_only_their_room(policy, allowed, kilobytes, tmp_path, monkeypatch):
    (tmp_path / "numa_maps").write_text(f"55d0 {policy} file=/bin/python N0=3\n")
    (tmp_path / "status").write_text(f"Mems_allowed:\t07\nMems_allowed_list:\t{allowed}\n")
    for node in range(3):
        (tmp_path / f"node{node}").mkdir()
        lines = f"MemTotal: 99 kB\nMemFree: {10 * node + 5} kB\nActive(anon): 9 kB\nInactive(file): 5 kB\n"
        (tmp_path / f"node{node}" / "meminfo").write_text(lines)
    monkeypatch.setattr(_memory, "_NODES", tmp_path)
    monkeypatch.setattr(_memory, "_OWN", tmp_path)
    found = [_memory.lack_of_room(1024 * kilobytes + more, Membership(None, 60)) for more in (0, 1)]
    assert not found[0] and "NUMA node" in found[1]


@pytest.mark.skipif(sys.platform != "linux", reason="ranks share memory only on Linux")
def test_a_hosts_ranks_share_one_store_that_has_no_name():
    def body(group):
        engine = Engine(group)
        with engine.attach() as balancer:
            row = balancer._staging.store.rows[0][0]
            if engine.rank:
                row[0] = 123
            engine.meet()
            [line] = [
                line
                for line in Path("/proc/self/maps").read_text().splitlines()
                if line.startswith(f"{row.data_ptr():x}-")
            ]
            assert line.endswith("/memfd:eplb-store (deleted)")
            return row[0].item()

    assert on_ranks(2, body) == [123, 123]


def test_a_pause_that_changes_nothing_fills_nothing_and_a_reload_only_what_changed(monkeypatch):
    filled, fill = [], HostStore._fill_layer
    monkeypatch.setattr(HostStore, "_fill_layer", lambda store, *a: filled.append(a[1]) or fill(store, *a))

    def body(group):
        engine = small(group)
        with engine.attach(source="host") as balancer:
            for layers in ([], [1]):
                with balancer.paused():
                    for layer in layers:
                        engine.layers[layer].dispatcher.load("down", engine.whole[layer].down.mul_(2))
            engine.send(engine.plan(1))
            engine.serve_until(1)
            return balancer._staging.from_store

    assert on_ranks(2, body) == [True, True]
    assert sorted(filled) == [0, 0, 1, 1, 1, 1]


def test_other_hosts_are_filled_all_at_once_by_all_their_ranks_with_progress_in_the_log(hosts, monkeypatch, caplog):
    posted, wait_for = {}, Membership.wait_for
    monkeypatch.setattr(_host_store, "_PROGRESS_SECONDS", 0)

    def noting(group, transfers):
        posted[group.rank] = max(posted.get(group.rank, 0), len(transfers))
        wait_for(group, transfers)

    def body(group):
        hosts.name = "aabb"[group.rank()]
        engine = small(group, experts=16, spare_slots=0)
        with engine.attach(source="host") as balancer:
            engine.send(engine.plan(1))
            engine.serve_until(1)
            return balancer._staging.from_store

    monkeypatch.setattr(Membership, "wait_for", noting)
    with caplog.at_level(logging.INFO, "eplb"):
        assert all(on_ranks(4, body))
    assert posted == dict.fromkeys(range(4), 8)  # its 4 experts out, and half of the other host's 8 in
    assert "filling the host copy: layer 2 of 2" in caplog.text


def test_a_damaged_row_is_never_committed():
    def body(group):
        engine = small(group)
        with engine.attach(source="host") as balancer:
            for rows in balancer._staging.store.rows:
                rows[:, 3] = 77
            engine.meet()
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine()

    on_ranks(2, body)


def lose_the_last_of_three(before, after=holds_its_experts, **options):
    smaller = dist.HashStore()

    def body(group):
        engine = small(group)
        with engine.attach(**options) as balancer:
            before(engine)
            engine.meet()
            if engine.rank < 2:
                balancer.regroup(make_group(smaller, engine.rank, 2))
                assert after(engine)

    on_ranks(3, body)


def test_lost_experts_come_back_as_the_last_reload_left_them():
    lose_the_last_of_three(reload)


@pytest.mark.parametrize("source", ["auto", "host"])
def test_a_copy_that_a_survivor_shows_to_be_stale_replaces_no_expert(source):
    def write(engine):
        if engine.rank:
            engine.layers[1].dispatcher.weights["down"].data[0] += 1

    with pytest.raises(LayoutError, match=r"no copy is left of .* the host copy is stale"):
        lose_the_last_of_three(write, source=source)


def test_a_write_that_only_the_lost_rank_had_is_found_in_the_background_and_told_to_all(hosts, monkeypatch):
    def write(engine):
        if engine.rank == 2:
            engine.layers[1].dispatcher.weights["down"].data[0] += 1
        gather, deadline = engine.balancer._slots.membership.gather, time.monotonic() + 60
        while not all(
            gather("host copy is stale" in engine.balancer.status()["last_error"] or time.monotonic() > deadline)
        ):
            engine.serve(1, check=False)

    monkeypatch.setattr(_slots, "_CHECK_SHARE", 1)
    monkeypatch.setattr(_memory, "host_name", lambda: str(threading.get_ident()))
    with pytest.raises(LayoutError, match="the host copy is stale"):
        lose_the_last_of_three(write, interval=2)


def test_a_pause_renews_a_stale_copy():
    def write(engine):
        for layer, whole in zip(engine.layers, engine.whole, strict=True):
            layer.dispatcher.weights["down"].data.mul_(2), whole.down.mul_(2)
        engine.balancer.health.stale_fill = 1
        with engine.balancer.paused():
            pass

    lose_the_last_of_three(write)


def test_a_damaged_row_replaces_no_expert():
    def damage(engine):
        engine.balancer._staging.store.rows[1][:, 0] = 77

    with pytest.raises(EplbError, match=r"no copy is left of expert . of layer 1: the host's is damaged"):
        lose_the_last_of_three(damage)


@pytest.mark.parametrize("where", ["aaaa", "aaab"])
def test_a_newcomer_that_fails_while_the_copy_is_filled_costs_the_others_no_expert(where, hosts, monkeypatch):
    three, four, two, fill = dist.HashStore(), dist.HashStore(), dist.HashStore(), HostStore.fill

    def failing(store, *arguments):
        if store._group.size == 4:
            store._group.together(lambda: 1 / (store._group.rank < 3))
        fill(store, *arguments)

    def body(everyone):
        rank = everyone.rank()
        hosts.name = where[rank]
        if rank == 3:
            with pytest.raises(ZeroDivisionError):
                small(make_group(four, 3, 4), spare_slots=2).attach()
            return
        engine = small(make_group(three, rank, 3))
        with engine.attach() as balancer:
            with pytest.raises(EplbError, match="rank 3 failed"):
                balancer.regroup(make_group(four, rank, 4))
            if rank < 2:
                balancer.regroup(make_group(two, rank, 2))
                assert holds_its_experts(engine)

    monkeypatch.setattr(HostStore, "fill", failing)
    on_ranks(4, body)


def test_a_row_that_a_broken_off_fill_has_half_written_is_not_trusted(monkeypatch):
    def write_and_fail(engine):
        if not engine.rank:
            monkeypatch.setattr(RowFormat, "pack", lambda *_: (_ for _ in ()).throw(TransferError("device lost")))
        with pytest.raises(EplbError, match="device lost"):
            reload(engine)
        engine.meet()
        monkeypatch.undo()

    with pytest.raises(LayoutError, match="the host copy is stale"):
        lose_the_last_of_three(write_and_fail)


@pytest.mark.parametrize("source", ["auto", "peer"])
@pytest.mark.parametrize("away", [0, 2])
def test_a_rank_that_returns_after_a_reload_gets_the_new_weights(source, away):
    smaller = dist.HashStore()

    def body(group):
        engine = small(group, spare_slots=5 if source == "peer" else 1)
        with engine.attach(source=source) as balancer:
            if engine.rank != away:
                balancer.regroup(make_group(smaller, engine.rank - (engine.rank > away), 2))
                reload(engine)
            else:
                for whole in engine.whole:
                    whole.down.mul_(-2)
            balancer.regroup(group)
            assert holds_its_experts(engine)
            engine.serve(2)

    on_ranks(3, body)
