import pytest
from thread_ranks import Engine, on_ranks, same_sets
from torch import nn

from eplb import EplbError
from eplb.worker import attach, parse_module


def refusals(ranks, start):
    def body(group):
        with pytest.raises(EplbError) as refused:
            start(group)
        return str(refused.value)

    return on_ranks(ranks, body)


def test_a_model_without_moe_layers_is_refused():
    with pytest.raises(ValueError, match="no MoE layers"):
        attach(nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"interval": 0}, "interval is 0"),
        ({"source": "disk"}, "expected auto, host or peer"),
        ({"staging_bytes": 10}, "too small"),
        ({"staging_bytes": 1e9 + 0.5}, "whole number"),
        ({"self_test": True}, "expected a function"),
        ({"groups": 3}, "groups the 8 experts"),
        ({"interval": 5}, "the ranks differ in interval"),
        ({"scheduler": "nowhere", "auth_key": "k"}, "nowhere"),
    ],
)
def test_a_mistake_on_one_rank_is_named_on_all(options, cause):
    for message in refusals(2, lambda group: Engine(group).attach(**options if group.rank() else {})):
        assert cause in message


def test_ranks_with_different_models_are_refused():
    for message in refusals(2, lambda group: Engine(group, layers=2 + group.rank()).attach()):
        assert "differ in the number of MoE layers" in message


def test_layers_cannot_share_a_dispatcher_or_be_attached_twice():
    def body(group):
        engine = Engine(group)
        with engine.attach(), pytest.raises(EplbError, match="already attached"):
            attach(engine, group=group)
        engine.layers[1].dispatcher = engine.layers[0].dispatcher
        with pytest.raises(EplbError, match="shares its dispatcher"):
            engine.attach()

    on_ranks(1, body)


def test_two_models_in_one_process_keep_their_own_counts_and_layouts():
    def body(group):
        target, draft = Engine(group), Engine(group, experts=6, layers=1, seed=1)
        start = draft.layout
        assert parse_module(draft) == ([draft.layers[0].dispatcher], [draft.layers[0].expert_load_collector])
        with target.attach(), draft.attach(interval=1, job="draft"):
            target.send(target.plan(1))
            target.serve_until(1)
            draft.serve(1, tokens=5)
            assert draft.uploads.get(timeout=60).total.sum() == 10
            assert same_sets(target.layout, target.plan(1))
            assert same_sets(draft.layout, start)

    on_ranks(2, body)
