"""The drop-in's thread body without a pool. examples/mindiesd_unit_test.py has the plain cases."""

from queue import Queue
from threading import Thread
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from eplb import EplbError, worker
from eplb.integrations.mindiesd import (
    DynamicDispatcher,
    ExpertLoadCollector,
    TaskPayload,
    TaskType,
    expert_info_transfer_pool,
)

WEIGHTS = torch.arange(4.0).view(4, 1)
SWAP = {
    "device_indices": [0, 1, 1, 0],
    "local_expert_indices": [0, -1, -1, 1],
    "local_expert_list": [0, 3],
    "expert_trans_tensor": torch.eye(4),
}


def own_layer():
    dispatcher = DynamicDispatcher(4, WEIGHTS, WEIGHTS, 0, 2)
    return SimpleNamespace(dispatcher=dispatcher, expert_load_collector=ExpertLoadCollector(4, lb_interval=2))


def model_of(*layers):
    return SimpleNamespace(named_modules=lambda: [("", object()), *((str(i), each) for i, each in enumerate(layers))])


def serve(model, *tasks, body=expert_info_transfer_pool):
    instructions, reports = Queue(), Queue()
    for task in (*tasks, None):
        instructions.put(task)
    body(model, instructions, reports, 0)
    return list(reports.queue)


def update(layer=0, **changes):
    return TaskPayload(TaskType.UPDATE_LAYOUT, moe_layer_idx=layer, data=SWAP | changes)


def test_mocks_are_profiled_and_updated_by_layer_and_strays_are_skipped():
    layers = [MagicMock(), MagicMock()]
    for index, layer in enumerate(layers):
        layer.expert_load_collector.get_expert_load.return_value = torch.tensor([index, 8])
    strays = "text", update(2), update(-1), TaskPayload(TaskType.PROFILE, moe_layer_idx=2)
    reports = serve(model_of(*layers), *strays, update(1), TaskPayload(TaskType.PROFILE))
    assert [(report["moe_layer_idx"], report["load"].tolist()) for report in reports] == [(0, [0, 8]), (1, [1, 8])]
    assert [layer.dispatcher.copy_module_weight_and_map.call_count for layer in layers] == [0, 1]


def test_a_collector_asks_for_its_report_at_its_interval():
    layer, instructions, reports = own_layer(), Queue(), Queue()
    thread = Thread(target=expert_info_transfer_pool, args=(model_of(layer), instructions, reports, "cpu"), daemon=True)
    thread.start()
    instructions.put(TaskPayload(TaskType.PROFILE, moe_layer_idx=0))
    assert not reports.get(timeout=60)["load"].any()
    for _ in range(2):
        layer.expert_load_collector.collect_expert_load(torch.tensor([1, 3]))
    instructions.put("exit")
    thread.join()
    assert [report["load"].tolist() for report in reports.queue] == [[0, 2, 2, 4]]


def test_a_second_update_is_dropped_until_the_first_is_taken():
    layer = own_layer()
    serve(model_of(layer), update(), update(local_expert_list=[3, 0], local_expert_indices=[1, -1, -1, 0]))
    assert layer.dispatcher.local_expert_list == [0, 1]
    assert layer.dispatcher.check_consistency() and layer.dispatcher.local_expert_list == [0, 3]


@pytest.mark.parametrize(
    ("task", "message"),
    [
        (update(None), "needs a moe_layer_idx"),
        (update(local_expert_list=[0, 4]), "has 4 experts"),
        (update(local_expert_list=[3, 0]), "do not fit"),
        (update(device_indices=[0, 0, 1, 0]), "do not fit"),
    ],
)
def test_a_wrong_update_is_an_error_and_changes_nothing(task, message):
    layer = own_layer()
    with pytest.raises(EplbError, match=message):
        serve(model_of(layer), task)
    assert not layer.dispatcher.check_consistency()


def test_one_of_several_ranks_cannot_update_by_itself(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    with pytest.raises(EplbError, match="same pass"):
        serve(model_of(own_layer()), update())


def test_a_stand_in_is_told_what_it_lacks():
    layer = SimpleNamespace(dispatcher=SimpleNamespace(), expert_load_collector=SimpleNamespace())
    with pytest.raises(EplbError, match="layer 0 has no weight1_list_cpu"):
        serve(model_of(layer), update())


@pytest.mark.parametrize("make", [own_layer, MagicMock])
def test_the_workers_thread_body_points_to_the_drop_in(make):
    with pytest.raises(EplbError, match=r"not attached.*mindiesd\.expert_info_transfer_pool"):
        serve(model_of(make()), body=worker.expert_info_transfer_pool)
