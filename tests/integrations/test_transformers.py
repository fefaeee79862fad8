import copy
import json
import queue
import threading

import numpy as np
import pytest
import torch
from thread_ranks import on_ranks, random_layout
from tiny_models import MOE_TYPES, tiny_model
from transformers import StaticCache

from eplb import EplbError
from eplb.integrations.transformers import load, parallelize
from eplb.worker import TaskPayload, TaskType, attach, parse_module


def tokens_of(rank):
    return torch.randint(3, 64, (2, 5 + rank), generator=torch.Generator().manual_seed(rank))


@pytest.mark.parametrize("mode", ["a2a", "ag"])
@pytest.mark.parametrize("kind", MOE_TYPES)
def test_logits_match_the_unsharded_model_while_experts_move(kind, mode):
    whole = tiny_model(kind)

    @torch.no_grad()
    def body(group):
        model, tokens = parallelize(copy.deepcopy(whole), group=group, mode=mode), tokens_of(group.rank())
        dispatchers, _ = parse_module(model)
        assert {len(tensor) for dispatcher in dispatchers for tensor in dispatcher.weights.values()} == {4}
        expected = whole(tokens).logits
        with attach(model, group=group, vote_every=1, self_test=lambda: model(tokens)) as balancer:
            layout = random_layout((len(dispatchers), 3, 4), 8, seed=1)
            balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data={"layout": layout, "base_version": 0}))
            while not balancer.status()["plans_committed"]:
                torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)
                balancer.step()
            torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=0)

    on_ranks(3, body)


@pytest.mark.parametrize("kind", MOE_TYPES)
def test_a_checkpoint_loads_with_only_the_ranks_own_experts(kind, tmp_path):
    whole, one_at_a_time = tiny_model(kind), threading.Lock()
    whole.save_pretrained(tmp_path, max_shard_size="60KB")

    @torch.no_grad()
    def body(group):
        with one_at_a_time:  # transformers patches torch globally while it loads
            model = load(str(tmp_path), group=group)
        group.barrier().wait()
        assert type(model) is type(whole)
        for dispatcher in parse_module(model)[0]:
            assert all(t.untyped_storage().nbytes() == 5 * t[0].nbytes for t in dispatcher.weights.values())
        tokens = tokens_of(group.rank())
        torch.testing.assert_close(model(tokens).logits, whole(tokens).logits, atol=1e-4, rtol=0)

    on_ranks(2, body)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("mode", ["a2a", "ag"])
def test_padding_is_never_counted(mode, skip_padding):
    whole = tiny_model("mixtral")

    @torch.no_grad()
    def body(group):
        model = parallelize(copy.deepcopy(whole), group=group, mode=mode, skip_padding=skip_padding)
        tokens, mask = tokens_of(0), torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]])
        with attach(model, group=group, interval=1) as balancer:
            balancer.daemon.upload_queue = uploads = queue.Queue()
            served, expected = (m(tokens, attention_mask=mask).logits for m in (model, whole))
            balancer.step()
            assert np.all(uploads.get(timeout=60).total.sum(1) == 7 * 2 * (2 if mode == "ag" else 1))
        compared = mask.bool() if skip_padding else slice(None)
        torch.testing.assert_close(served[compared], expected[compared], atol=1e-4, rtol=0)

    on_ranks(2, body)


@torch.no_grad()
def test_a_static_caches_long_mask_is_read_at_the_caches_position():
    whole, mask = tiny_model("mixtral"), (torch.arange(16) < 5).long()[None]
    model = parallelize(copy.deepcopy(whole), skip_padding=True)
    served, expected = (
        m(tokens_of(0)[:1], attention_mask=mask, cache=StaticCache(config=m.config, max_cache_len=16)).logits
        for m in (model, whole)
    )
    torch.testing.assert_close(served, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "cause"), [({"intermediate_size": 8}, "do not fit"), ({"hidden_size": "x"}, "hidden")]
)
def test_a_config_that_does_not_fit_the_checkpoint_is_named(change, cause, tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(EplbError, match=cause):
        load(str(tmp_path))


def test_a_dense_model_and_a_second_call_are_refused():
    with pytest.raises(EplbError, match="no MoE layers"):
        parallelize(tiny_model("llama"))
    with pytest.raises(EplbError, match="already"):
        parallelize(parallelize(tiny_model("olmoe")))


def test_a_refused_call_leaves_the_model_whole():
    model = tiny_model("olmoe")
    for options, cause in [({"spare_slots": 5}, "no layout fits"), ({"mode": "x"}, "unknown mode")]:
        with pytest.raises(EplbError, match=cause):
            on_ranks(2, lambda group: parallelize(model, group=group, **options))  # noqa: B023
    assert len(model.model.layers[0].mlp.experts.down_proj) == 8
