"""Unit tests of a rank's thread body as MindIE-SD's users write them: plain queues, no scheduler, no process group.

pytest examples/mindiesd_unit_test.py
"""

from queue import Queue
from types import SimpleNamespace
from unittest.mock import Mock

import torch
from torch import nn

from eplb.integrations.mindiesd import (
    DynamicDispatcher,
    ExpertLoadCollector,
    TaskPayload,
    TaskType,
    expert_info_transfer_pool,
)

WEIGHTS = torch.arange(4.0).view(4, 1, 1)  # expert e has the weight e
# Rank 0 of 2 gives up expert 1, and gets expert 3.
SWAP = {
    "device_indices": [0, 1, 1, 0],
    "local_expert_indices": [0, -1, -1, 1],
    "local_expert_list": [0, 3],
    "expert_trans_tensor": torch.eye(4)[[0, 3, 2, 1]],
}


def serve(dispatcher, collector, *tasks):
    """Returns the reports."""
    layer, instructions, reports = nn.Module(), Queue(), Queue()
    layer.dispatcher, layer.expert_load_collector = dispatcher, collector
    for task in (*tasks, "exit"):
        instructions.put(task)
    expert_info_transfer_pool(layer, instructions, reports, "cpu")
    return list(reports.queue)


def test_profile_reports_prefix_sums():
    dispatcher, collector = DynamicDispatcher(4, WEIGHTS, WEIGHTS, ep_rank=0, ep_size=2), ExpertLoadCollector(4)
    collector.collect_expert_load(torch.tensor([0, 0, 0, 1, 1, 3], dtype=torch.int32))
    [report] = serve(dispatcher, collector, TaskPayload(TaskType.PROFILE, moe_layer_idx=0))
    assert (report["moe_layer_idx"], report["load"].tolist(), report["local_expert_list"]) == (0, [3, 5, 5, 6], [0, 1])


def test_update_gives_the_layer_its_new_experts():
    dispatcher = DynamicDispatcher(4, WEIGHTS, -WEIGHTS, ep_rank=0, ep_size=2)
    serve(dispatcher, ExpertLoadCollector(4), TaskPayload(TaskType.UPDATE_LAYOUT, moe_layer_idx=0, data=SWAP))
    assert dispatcher.check_consistency()
    weight1, weight2, _, ranks, slots, experts = dispatcher.update_module_weight_and_map()
    assert [weight.item() for weight in (*weight1, *weight2)] == [0, 3, 0, -3]
    assert (ranks.tolist(), slots.tolist(), experts) == ([0, 1, 1, 0], [0, -1, -1, 1], [0, 3])
    assert not dispatcher.check_consistency()


def test_update_reaches_a_mock():
    dispatcher = SimpleNamespace(weight1_list_cpu=WEIGHTS, weight2_list_cpu=WEIGHTS, copy_module_weight_and_map=Mock())
    serve(dispatcher, Mock(), TaskPayload(TaskType.UPDATE_LAYOUT, moe_layer_idx=0, data=SWAP))
    staged = dispatcher.copy_module_weight_and_map.call_args.kwargs
    assert [weight.item() for weight in staged["weight1"]] == [0, 3] and staged["layer_idx"] == 0
