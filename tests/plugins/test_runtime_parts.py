"""The runtime plug-in on stand-ins for the engines' state. `tests/engines` runs it in the engines themselves."""

import contextlib
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from thread_ranks import on_ranks, random_layout, same_sets
from torch.utils._python_dispatch import TorchDispatchMode

from eplb import EplbError
from eplb.formats import write_layout
from eplb.integrations.plugin.runtime import Balancers, RuntimeSettings, replica_slots
from eplb.integrations.sglang._engine import SglangEngine, nearest_replicas
from eplb.integrations.vllm._engine import VllmEngine
from eplb.worker import TaskPayload, TaskType

LAYERS, EXPERTS, RANKS, SLOTS = 2, 6, 2, 4
START = torch.arange(RANKS * SLOTS).repeat(LAYERS, 1) % EXPERTS
PLAN = random_layout((LAYERS, RANKS, SLOTS), EXPERTS, seed=3)
UNUSED = socket.socket()  # bound but not listening, so that no other program has the port
UNUSED.bind(("127.0.0.1", 0))


def engine_tables(held, width):
    slots = torch.full((len(held), EXPERTS, width), -1)
    for layer, expert in np.ndindex(len(held), EXPERTS):
        found = (held[layer] == expert).nonzero().flatten()
        slots[layer, expert, : len(found)] = found
    return slots, (slots >= 0).sum(-1)


class Rank:
    """Expert e's weights all equal `scale` times e. Like the real loaders, `load` assumes the first order."""

    def __init__(self, kind, group, **variables):
        self.group, self.rank, self.scales = group, group.rank(), torch.ones(LAYERS, 1)
        self.weights = START.view(LAYERS, RANKS, SLOTS, 1)[:, self.rank].float()
        # SGLang's rows 0 and 2 are dense layers.
        self.rows = [0, 1] if kind == "vllm" else [1, 3]
        self.held = START.clone() if kind == "vllm" else START.repeat(2, 1)
        self.slots, self.replicas = engine_tables(self.held, 8)
        self.counts = torch.zeros(self.held.shape, dtype=torch.int32)
        self.engine = getattr(self, f"_{kind}")()
        # Nothing listens there: plans come from the test.
        variables = {"EPLB_SCHEDULER": f"127.0.0.1:{UNUSED.getsockname()[1]}", "EPLB_INTERVAL": "4", **variables}
        self.balancers = Balancers(RuntimeSettings.from_environment(variables), None, torch.device("cpu"), group)
        self.balancers.add(self.engine, group)
        self.balancer = self.balancers._jobs[0].balancer

    def _vllm(self):
        model = SimpleNamespace(num_logical_experts=EXPERTS, expert_weights=[[layer] for layer in self.weights])
        tables = {"logical_to_physical_map": self.slots, "logical_replica_count": self.replicas}
        state = SimpleNamespace(model=model, physical_to_logical_map=self.held, expert_load_pass=self.counts, **tables)
        return VllmEngine(SimpleNamespace(should_record_tensor=torch.tensor(True)), state, "ag", self.rank, RANKS)

    def _sglang(self):
        metadata = SimpleNamespace(
            ep_size=RANKS,
            num_logical_experts=EXPERTS,
            physical_to_logical_map=self.held,
            physical_to_logical_map_cpu=self.held.clone(),
            logical_to_all_physical_map=self.slots,
            logical_to_all_physical_map_cpu=self.slots.clone(),
            logical_to_all_physical_map_num_valid=self.replicas,
            logical_to_rank_dispatch_physical_map=self.slots[..., 0].clone(),
        )
        weights = {row: [layer] for row, layer in zip(self.rows, self.weights, strict=True)}
        return SglangEngine(metadata, weights, self.counts, mode="a2a", rank=self.rank, nodes=1)

    @property
    def layout(self):
        return self.held[self.rows].view(LAYERS, RANKS, SLOTS).numpy()

    def load(self, layer, scale):
        self.balancers.hold_at_home()
        self.weights[layer, :, 0] = scale * START.view(LAYERS, RANKS, SLOTS)[layer, self.rank]
        self.scales[layer] = scale

    def serve(self):
        self.balancers.begin_pass()
        self.group.barrier().wait()
        own = torch.tensor(self.layout[:, self.rank])
        assert torch.equal(self.weights[..., 0][own >= 0], (self.scales * own)[own >= 0])
        slots, replicas = engine_tables(self.held[self.rows], 8)
        assert torch.equal(self.slots[self.rows], slots) and torch.equal(self.replicas[self.rows], replicas)
        self.balancers.step(True, "decode")

    def serve_until(self, layout):
        for _ in range(3000):
            if same_sets(self.layout, layout):
                return self.serve()
            self.serve()
        raise AssertionError(self.balancer.status())

    def move_to(self, layout):
        plan = {"layout": layout, "base_version": self.balancer.status()["version"]}
        self.balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data=plan))
        self.serve_until(layout)


def on_engine(kind, body, **variables):
    def run(group):
        rank = Rank(kind, group, **variables)
        with contextlib.closing(rank.balancers):
            return body(rank)

    return on_ranks(RANKS, run)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("EPLB_AUTH_KEY", "test")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_an_update_of_one_layer_lands_in_the_right_slots_and_no_move_undoes_it(kind):
    def body(rank):
        rank.move_to(PLAN)
        rank.load(1, scale=3)
        rank.serve_until(PLAN)  # by itself
        rank.move_to(PLAN[::-1, ::-1])

    on_engine(kind, body)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_tables_that_a_sleep_wiped_are_written_before_the_next_pass(kind):
    def body(rank):
        rank.move_to(PLAN)
        rank.balancers.hold_still()
        for table in (rank.held, rank.slots, rank.replicas):
            table[rank.rows] = 5
        rank.serve()
        assert same_sets(rank.layout, PLAN)

    on_engine(kind, body)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_counts_by_slot_become_counts_by_expert_in_at_most_four_device_operations(kind):
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            assert not {torch.Tag.data_dependent_output} & set(operation.tags)
            self.operations += not operation.is_view
            return operation(*args, **kwargs or {})

    def body(rank):
        rank.move_to(PLAN)
        into = torch.zeros(LAYERS, EXPERTS, dtype=torch.int32)
        rank.counts[rank.rows] = 1 + torch.arange(RANKS * SLOTS, dtype=torch.int32)
        rank.engine.take_counts(into)
        expected = [np.bincount(held.ravel(), 1 + np.arange(RANKS * SLOTS)).tolist() for held in rank.layout]
        assert into.tolist() == expected
        for _ in range(9):  # two windows
            rank.balancers.begin_pass()
            with Counting() as counting:
                counting.operations = 0
                rank.balancers.step(True, "prefill")
            assert 1 <= counting.operations <= 4

    on_engine(kind, body)


def test_an_engine_boots_into_a_saved_layout_of_its_own_shape_only(tmp_path):
    write_layout(tmp_path / "default.json", PLAN, EXPERTS)
    write_layout(tmp_path / "short.json", PLAN[:1], EXPERTS)
    write_layout(tmp_path / "with-draft.json", np.concatenate([PLAN, PLAN[:1, ::-1]]), EXPERTS)
    for name in ("{job}.json", "with-draft.json"):
        for layout in on_engine("vllm", lambda rank: rank.serve() or rank.layout, EPLB_LAYOUT=f"{tmp_path}/{name}"):
            assert same_sets(layout, PLAN)
    with pytest.raises(EplbError, match=r"has \(1, 2, 4\).*job default has \(2, 2, 4\)"):
        on_engine("vllm", print, EPLB_LAYOUT=f"{tmp_path}/short.json")


def test_an_engine_starts_although_its_wake_cost_cannot_be_timed(monkeypatch, caplog):
    def short_of_memory(device):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("eplb.integrations.plugin.runtime._balancers.measure_wake_cost", short_of_memory)
    assert on_engine("vllm", lambda rank: rank.balancers.wake_cost, EPLB_DISPATCH="level") == [0, 0]
    assert "counts as 0: no room" in caplog.text


def test_an_empty_slot_is_in_no_experts_list():
    slots, replicas = replica_slots(np.array([[[-1, -1], [1, 0], [0, 2]]]), 3, width=2)
    assert (slots.tolist(), replicas.tolist()) == ([[[3, 4], [2, -1], [5, -1]]], [[2, 1, 1]])


def test_the_nearest_replica_is_the_ranks_own_then_its_nodes_then_any_in_turn():
    layout = np.array([[[0], [1], [2], [0], [1], [2], [3], [3], [3]]])  # three nodes of three ranks
    tables = replica_slots(layout, 4, width=3)
    chosen = np.array([nearest_replicas(*tables, rank, per_rank=1, per_node=3)[0] for rank in range(9)])
    assert chosen[:6, 0].tolist() == [0, 0, 0, 3, 3, 3]
    assert set(chosen[6:, 0]) == {0, 3}
    assert np.bincount(chosen[:, 3]).tolist()[6:] == [3, 3, 3]


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"EPLB_INTERVAL": "often"}, "EPLB_INTERVAL is 'often'; expected a whole number"),
        ({"EPLB_OBSERVE_ONLY": "maybe"}, "expected 1 or 0"),
        ({"EPLB_STAGING_BYTES": "much"}, "EPLB_STAGING_BYTES"),
        ({"EPLB_DISPATCH": "split"}, "static, level"),
        ({"EPLB_JOB": "a b"}, "not a job name"),
        ({"EPLB_SCHEDULER": "host:1", "EPLB_RECORD": "load.npz"}, "give that one --record"),
    ],
)
def test_a_wrong_variable_is_named(variables, cause):
    with pytest.raises(EplbError, match=cause):
        RuntimeSettings.from_environment(variables)
