import copy
import pickle

import numpy as np
import pytest
import torch
from thread_ranks import Engine, on_ranks, random_layout
from torch.utils._python_dispatch import TorchDispatchMode

from eplb import EplbError
from eplb.worker import DynamicDispatcher, ExpertLoadCollector


def dispatcher_for(layout, experts, rank=0, mode="a2a", **options):
    weights = {"w": torch.zeros(layout.shape[1])}
    return DynamicDispatcher(weights, layout, num_experts=experts, rank=rank, mode=mode, **options)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(0, 4), (50, 4), (9000, 8), (30,), (3, 5, 2)])
def test_every_token_goes_to_a_slot_that_holds_its_expert(shape, dtype):
    layout = random_layout((1, 4, 5), 11, seed=0)[0]
    ids = torch.randint(11, shape, generator=torch.Generator().manual_seed(0), dtype=dtype)
    collector = ExpertLoadCollector(11)
    collector.collect(ids)
    dispatcher = dispatcher_for(layout, 11)
    first, repeated, padding = dispatcher.route(ids), dispatcher.route(ids), dispatcher.route(ids * 0 - 1)
    assert np.array_equal(layout.ravel()[first], ids)
    assert torch.equal(first, repeated)
    assert ((padding >= 0) & (padding < layout.size)).all()
    assert torch.equal(collector.state.counts.long(), ids.flatten().bincount(minlength=11))


@pytest.mark.parametrize("period", [1, 2, 3, 4, 16])
@pytest.mark.parametrize("replicas", [2, 3, 5])
def test_replicas_get_even_shares_also_of_periodic_traffic(replicas, period):
    layout = np.array([[0, 1 + rank] for rank in range(replicas)])
    ids = (torch.arange(600 * period) % period != 0).long()[:, None]
    slots = dispatcher_for(layout, replicas + 1, mode="ag").route(ids)[ids == 0]
    assert (slots // 2).bincount().max() <= 1.05 * 600 / replicas


@pytest.mark.parametrize("replicas", [2, 5, 7, 13, 32])
def test_ranks_that_route_their_own_tokens_give_replicas_even_shares_together(replicas):
    layout = np.array([[0 if rank < replicas else 33, 1 + rank] for rank in range(32)])
    ids = torch.zeros(240, 1, dtype=torch.int64)
    slots = torch.cat([dispatcher_for(layout, layout.max() + 1, rank).route(ids) for rank in range(32)])
    assert slots.flatten().bincount().max() <= 1.05 * len(slots) / replicas


def test_ranks_that_see_all_tokens_choose_the_same_replica_and_others_spread_single_tokens():
    layout, token = np.array([[0, 1], [0, 2], [0, 3]]), torch.zeros(1, 1, dtype=torch.int64)
    assert len({dispatcher_for(layout, 4, rank, "ag").route(token).item() for rank in range(3)}) == 1
    assert len({dispatcher_for(layout, 4, rank, "a2a").route(token).item() for rank in range(3)}) == 3


def test_padding_is_not_counted_whatever_its_ids():
    collector = ExpertLoadCollector(4)
    collector.collect(torch.tensor([[1, 2], [-1, -1], [1, 3], [0, 99]]), torch.tensor([True, False, True, False]))
    assert collector.state.counts.tolist() == [0, 2, 1, 1]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("dispatch", ["static", "level"])
def test_ids_out_of_range_are_not_counted_and_are_spread_or_kept(dispatch, kernels, monkeypatch):
    monkeypatch.setenv("EPLB_KERNELS", kernels)
    layout = np.array([[0, 1, -1], [-1, -1, -1], [2, 3, 0], [1, 2, 3]])
    dispatcher, collector = dispatcher_for(layout, 4, mode="ag", dispatch=dispatch), ExpertLoadCollector(4)
    ids = torch.tensor([[-1, 2], [4, -9], [2**40 + 1, 4]]).repeat(200, 1)
    collector.collect(ids)
    spread = dispatcher.route(ids, torch.tensor(3), collector=collector)
    assert collector.state.counts.tolist() == [0, 0, 201, 0]
    assert (layout.ravel()[spread] >= 0).all()
    assert spread[ids != 2].bincount().max() < 1000 / 6
    assert torch.equal(dispatcher.route(ids, keep_padding=True, dtype=torch.int32), spread.where(ids == 2, -1).int())


@pytest.mark.parametrize("tokens", [1, 77, 20_000])
@pytest.mark.parametrize("mode", ["a2a", "ag"])
def test_the_compiled_loops_equal_plain_torch(mode, tokens, monkeypatch):
    generator, results = torch.Generator().manual_seed(0), []
    ids = torch.randint(-1, 12, (4, tokens), generator=generator).T
    valid = torch.rand(tokens, generator=generator) < 0.7
    for kernels in ("auto", "torch"):
        monkeypatch.setenv("EPLB_KERNELS", kernels)
        dispatcher, collector = dispatcher_for(random_layout((1, 4, 5), 11, 0)[0], 11, 3, mode), ExpertLoadCollector(11)
        results.append((dispatcher.route(ids, valid, collector=collector).tolist(), collector.state.counts.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("mode", ["a2a", "ag"])
def test_the_compiled_loop_uses_every_replica_that_plain_torch_does(mode, monkeypatch):
    for ranks in (2, 3, 7, 13, 31):
        # Expert 0 is on every rank, and expert 1 on all but the first.
        layout, results = np.array([[0, 2]] + [[0, 1]] * (ranks - 1)), []
        for kernels in ("auto", "torch"):
            monkeypatch.setenv("EPLB_KERNELS", kernels)
            ids = torch.arange(-1, 4, dtype=torch.int32).expand(200, 5)
            results.append([dispatcher_for(layout, 3, rank, mode).route(ids).tolist() for rank in range(ranks)])
        assert results[0] == results[1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"valid": torch.ones(3), "collector": ExpertLoadCollector(4)}, "3 entries for 2 tokens"),
        ({"valid": torch.ones(2)}, "needs a collector"),
        ({"collector": ExpertLoadCollector(3)}, "4 experts"),
        ({"load": torch.ones(4, dtype=torch.int64)}, 'only dispatch="level"'),
        ({"dtype": torch.float32}, "int32 or torch.int64"),
    ],
)
def test_a_call_that_a_kernel_could_not_serve_is_refused(options, cause):
    with pytest.raises(EplbError, match=cause):
        dispatcher_for(np.array([[0, 1], [2, 3]]), 4).route(torch.zeros(2, 2, dtype=torch.int64), **options)


def test_a_copy_of_a_used_dispatcher_and_collector_has_its_own_table_and_counts():
    ids, layout = torch.tensor([[0, 3]]), np.array([[0, 1], [2, 3]])
    dispatcher, collector = dispatcher_for(layout, 4), ExpertLoadCollector(4)
    dispatcher.route(ids, collector=collector)
    other, its_collector = copy.deepcopy((dispatcher, collector))
    other.state.show(layout[::-1], other.state.router.table_for(layout[::-1]))
    assert other.route(ids, collector=its_collector).tolist() == [[2, 1]]
    assert (its_collector.state.counts.tolist(), collector.state.counts.tolist()) == ([2, 0, 0, 2], [1, 0, 0, 1])


def test_counting_and_routing_never_read_a_device_value():
    class NoSync(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(operation)
            return operation(*args, **kwargs or {})

    seen, ids = [], torch.tensor([[1, 2], [0, 3]])
    collector, dispatcher = ExpertLoadCollector(4), dispatcher_for(np.array([[0, 1, 2], [2, 3, 0]]), 4)
    levelling = dispatcher_for(dispatcher.layout, 4, dispatch="level", wake_cost=3)
    with NoSync():
        collector.collect(ids)
        collector.collect(ids, torch.ones(2))
        dispatcher.route(ids)
        levelling.route(ids, load=torch.ones(4, dtype=torch.int64))
    syncing = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert torch.ops.aten.scatter_add_.default in seen
    assert not [operation for operation in seen if syncing & set(operation.tags)]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_graph_follows_a_commit_without_recompiling(backend):
    def body(group):
        engine = Engine(group, layers=1)
        layer, ids = engine.layers[0], torch.arange(8).view(4, 2)

        def hot_path(ids):
            layer.expert_load_collector.collect(ids)
            return layer.dispatcher.route(ids)

        run = torch.compile(hot_path, fullgraph=True, backend=backend) if engine.rank == 0 else hot_path
        with engine.attach():
            before = run(ids)
            engine.send(engine.plan(1))
            engine.serve_until(1)
            if engine.rank == 0:
                with torch._dynamo.config.patch(error_on_recompile=True):
                    after = run(ids)
                assert not torch.equal(before, after)
                assert np.array_equal(engine.layout.ravel()[after], ids)
                assert layer.expert_load_collector.state.counts.tolist() == [1] * 8

    on_ranks(2, body)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mode": "both"}, "unknown mode"),
        ({"dispatch": "best"}, "unknown dispatch"),
        ({"wake_cost": -1}, "wake_cost"),
        ({"wake_cost": "fast"}, "wake_cost"),
        ({"weights": {"w": [torch.zeros(2), torch.zeros(3)]}}, "differ in shape"),
        ({"weights": {"w": [torch.zeros(2)] * 2}}, "one tensor for two slots"),
        ({"rank": 2}, "within the expert-parallel group"),
        ({"layout": [[0, 0], [1, 2]], "num_experts": 3}, "twice"),
        ({"num_experts": 5}, "no slot for expert 4"),
        ({"weights": {"w": torch.zeros(4, 3)}}, "a rank has 2 slots"),
        ({"weights": {"w": torch.zeros(1, 3).expand(2, 3)}}, "expanded"),
        ({"weights": {}}, "no tensor"),
    ],
)
def test_a_dispatcher_that_could_not_move_its_experts_is_refused_at_once(change, cause):
    arguments = {"weights": {"w": torch.zeros(2, 3)}, "layout": [[0, 1], [2, 3]], "num_experts": 4, "rank": 0}
    with pytest.raises(EplbError, match=cause):
        DynamicDispatcher(**arguments | change)


def test_a_dispatcher_can_be_sent_to_another_process():
    dispatcher, ids = dispatcher_for(random_layout((1, 4, 5), 11, seed=0)[0], 11), torch.arange(11)[:, None]
    assert torch.equal(pickle.loads(pickle.dumps(dispatcher)).route(ids), dispatcher.route(ids))
