import pytest
import torch
from torch import nn

from eplb.serving.rank._toy import Experts, largest_error
from eplb.serving.rank._verify import Comparison


@pytest.mark.parametrize(("served_weight", "ties"), [(0.3, 1), (0.31, 0)])
def test_another_expert_is_accepted_only_at_a_tie(served_weight, ties):
    reference = nn.ModuleDict({"experts": Experts.random(4, 8, 4, torch.Generator().manual_seed(0))})
    hidden, ids, weights = torch.ones(1, 8), torch.tensor([[0, 2]]), torch.tensor([[0.7, served_weight]])
    served = {"logits": reference.experts(hidden, ids, weights), "experts.ids": ids, "experts.weights": weights}
    comparison = Comparison(reference, ["experts"])
    comparison.check(served, lambda: reference.experts(hidden, torch.tensor([[0, 1]]), torch.tensor([[0.7, 0.3]])))
    assert comparison.result()["router_ties"] == ties
    assert (comparison.result()["max_abs_error"] == 0) == bool(ties)


def test_a_nan_is_an_error():
    assert max(0.0, largest_error(torch.tensor([1.0, torch.nan]), torch.ones(2))) > 1e30
