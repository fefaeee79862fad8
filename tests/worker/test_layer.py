from types import SimpleNamespace

import numpy as np
import pytest
import torch
from thread_ranks import HIDDEN, Engine, on_ranks, same_sets
from torch import nn

import eplb
from eplb.worker import DynamicDispatcher, ExpertParallelLayer, Membership
from eplb.worker.native import NativeEngine


@pytest.mark.parametrize("dispatch", ["split", "static"])
@pytest.mark.parametrize("mode", ["a2a", "ag"])
def test_answers_stay_with_idle_ranks_padding_and_counts_that_do_not_divide(mode, dispatch):
    def body(group):
        engine = Engine(group, experts=10, mode=mode, dispatch=dispatch)
        with engine.attach():
            engine.serve(2, tokens=0)
            engine.serve(2, tokens=6, valid=torch.arange(6) > 2 * engine.rank)
            engine.send(engine.plan(1))
            engine.serve_until(1, tokens=7 * engine.rank)
            engine.serve(2)
            assert same_sets(engine.layout, engine.plan(1))

    on_ranks(3, body)


@pytest.mark.parametrize("mode", ["a2a", "ag"])
def test_ranks_compute_the_shares_of_eplb_split(mode):
    def body(group):
        engine = Engine(group, layers=1, mode=mode)
        ids = torch.tensor([0, 0, 0, 1, 1, 2, 5, 7])[torch.randint(8, (40, 1), generator=engine.inputs)]
        engine.layers[0](torch.ones(40, HIDDEN), ids, torch.ones(40, 1))
        return ids.flatten().bincount(minlength=8).numpy(), engine.layers[0].rows_computed, engine.layout

    counts, rows, layouts = zip(*on_ranks(4, body), strict=True)
    assert list(rows) == eplb.split(np.sum(counts, 0)[None], layouts[0])[0].sum(1).tolist()


EVERY_WAY = pytest.mark.parametrize(
    ("mode", "dispatch", "route"),
    [
        (mode, *way)
        for mode in ("a2a", "ag")
        for way in (("split", "static"), ("static", "static"), ("static", "level"))
    ],
)


def numbered_layer(group, layout, mode="a2a", dispatch="split", route="static", wake_cost=2):
    """Expert e multiplies by e + 1. An empty slot would give NaN."""
    slots = torch.tensor(layout[group.rank()] + 1.0).float()
    slots[slots == 0] = torch.nan
    dispatcher = DynamicDispatcher(
        {"w": slots}, layout, num_experts=4, rank=group.rank(), mode=mode, dispatch=route, wake_cost=wake_cost
    )
    return ExpertParallelLayer(lambda rows, local, _: rows * slots[local], dispatcher, group=group, dispatch=dispatch)


def check_answers(layer, seed):
    ids = torch.randint(-1, 5, (30, 2), generator=torch.Generator().manual_seed(seed))
    expected = ((ids + 1) % 5).sum(1, keepdim=True).float()
    assert torch.equal(layer(torch.ones(30, 1), ids, torch.ones(30, 2)), expected)


@EVERY_WAY
def test_empty_slots_a_drained_rank_and_ids_out_of_range_get_no_work(mode, dispatch, route):
    def body(group):
        layer = numbered_layer(group, np.array([[0, -1, 1], [-1, -1, -1], [2, 3, 0]]), mode, dispatch, route)
        check_answers(layer, group.rank())
        return layer.rows_computed

    assert [rows > 0 for rows in on_ranks(3, body)] == [True, False, True]


@EVERY_WAY
@pytest.mark.parametrize("other", [{"layout": np.array([[1, 0, 2], [2, 3, 0]])}, {"wake_cost": 9}])
def test_ranks_on_different_layouts_all_raise_before_any_token_moves(other, mode, dispatch, route):
    def body(group):
        options = {"layout": np.array([[0, 1, 2], [2, 3, 0]])} | (other if group.rank() else {})
        layer = numbered_layer(group, mode=mode, dispatch=dispatch, route=route, **options)
        with pytest.raises(eplb.EplbError, match=r"ranks \[1\] hold another layout"):
            check_answers(layer, 0)
        assert not layer.rows_computed

    on_ranks(2, body)


@EVERY_WAY
def test_layers_of_unequal_width_take_another_group_and_layout(mode, dispatch, route):
    before = [np.array([[0, 1], [2, 3]]), np.array([[2, 3, 1], [0, 1, -1]])]
    after = np.array([[[-1, -1, -1], [2, 3, -1], [0, 1, -1]], [[1, -1, -1], [0, 1, -1], [2, 3, 1]]])
    models = on_ranks(2, lambda group: nn.ModuleList(numbered_layer(group, a, mode, dispatch, route) for a in before))

    def body(group):
        if group.rank():
            model, place = models[2 - group.rank()], (2 - group.rank(), 2)
        else:
            layouts = after[0, :, :2], after[1]
            model, place = nn.ModuleList(numbered_layer(group, a, mode, dispatch, route) for a in layouts), (0, 3)
        engine = NativeEngine(model, *place)
        engine.regroup(group, after)
        for layer in model:
            check_answers(layer, group.rank())
        assert np.array_equal(engine.start_layout, after)
        assert engine.passes() == 1
        with pytest.raises(eplb.EplbError, match="more than the 2 slots"):
            engine.prepare(after[::-1], [0])

    on_ranks(3, body)


def test_ranks_agree_on_one_measured_wake_cost(monkeypatch):
    measured = iter([10, 500, 40])
    monkeypatch.setattr("eplb.worker.native._engine.measure_wake_cost", lambda device: next(measured))

    def body(group):
        layer = numbered_layer(group, np.array([[0, 1], [2, 3], [0, 2]]), "ag", "static", "level", "auto")
        engine = NativeEngine(layer, group.rank(), 3)
        engine.agree_on_dispatch(Membership(group, 60))
        check_answers(layer, group.rank())
        return engine.wake_cost, engine.dispatch, int(layer.dispatcher.state.table[-1])

    assert on_ranks(3, body) == [(40, "split", 40)] * 3


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_model_runs_its_layers_outside_the_graph_and_does_not_recompile_for_each():
    whole = SimpleNamespace(rank=lambda: 0, size=lambda: 1)
    layers = torch.nn.ModuleList(numbered_layer(whole, np.arange(4)[None]) for _ in range(12))
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        for seed, layer in enumerate(layers):
            layer.compile(backend="eager")
            check_answers(layer, seed)


def test_after_a_pass_the_wake_cost_is_that_of_the_layers_own_experts(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("eplb.worker.native._wake.time", SimpleNamespace(perf_counter=lambda: clock.now))

    def experts(rows, slots, _):
        assert 1 not in slots  # the empty one
        clock.now += 500 + 77 * len(slots.unique()) + len(rows)
        return rows

    layout = np.array([[0, -1, 1, 2]])
    layer = ExpertParallelLayer(
        experts, DynamicDispatcher({"w": torch.ones(4)}, layout, num_experts=3, rank=0, wake_cost="auto")
    )
    layer(torch.ones(2, 6), torch.tensor([[0], [2]]), torch.ones(2, 1))
    engine = NativeEngine(layer, 0, 1)
    engine.agree_on_dispatch(Membership(None, 60))
    assert engine.wake_cost == 77
