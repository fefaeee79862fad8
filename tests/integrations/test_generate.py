"""Ranks that generate at their own lengths get the whole model's tokens, and make one step for each pass."""

import copy
import queue
import threading

import pytest
import torch
from thread_ranks import on_ranks, random_layout, wait_until
from tiny_models import tiny_model
from transformers import ContinuousBatchingConfig, GenerationConfig

from eplb import EplbError
from eplb.integrations.transformers import load, parallelize
from eplb.worker import TaskPayload, TaskType, attach

WHOLE = tiny_model("mixtral", num_hidden_layers=2)
GREEDY = {"do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
BATCHING = ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16)


def prompt(rank):
    return torch.arange(5 + rank, 9 + 2 * rank)[None]


def tokens(model, rank, length, **options):
    return model.generate(prompt(rank), max_new_tokens=length, **GREEDY, **options)[0, -length:].tolist()


def on_attached_ranks(body, mode="a2a", whole=WHOLE, **options):
    """`body(model, balancer, rank)` on two ranks; returns each one's result and steps."""

    def attached(group):
        model = parallelize(copy.deepcopy(whole), group=group, mode=mode, dispatch="static")
        with attach(model, group=group, vote_every=1, **options) as balancer:
            return body(model, balancer, group.rank()), balancer.status()["steps"]

    return on_ranks(2, attached)


def send_plan(balancer):
    plan = {"layout": random_layout((2, 2, 5), 8, seed=1), "base_version": 0}
    balancer.inbox.put(TaskPayload(TaskType.UPDATE_LAYOUT, data=plan))
    wait_until(lambda: balancer.status()["plan_pending"])


@pytest.mark.parametrize("mode", ["a2a", pytest.param("ag", marks=pytest.mark.slow)])
def test_generate_takes_unequal_lengths_and_moves_experts_by_itself(mode):
    expected = [tokens(WHOLE, 0, 2), tokens(WHOLE, 1, 9)]

    def body(model, balancer, rank):
        send_plan(balancer)
        for calls in range(1, 200):
            assert tokens(model, rank, len(expected[rank])) == expected[rank]
            assert balancer.status()["steps"] == 9 * calls
            if balancer.status()["plans_committed"]:
                return tokens(model, rank, len(expected[rank]))

    assert [result for result, _ in on_attached_ranks(body, mode)] == expected


def test_generate_counts_no_token_of_an_idle_rank():
    def body(model, balancer, rank):
        balancer.daemon.upload_queue = uploads = queue.Queue()
        tokens(model, rank, 1 + 5 * rank)
        return uploads.get(timeout=60).total.sum(1).tolist()

    assert [result for result, _ in on_attached_ranks(body, interval=6)] == [[4 * 2] * 2, [(5 + 5) * 2] * 2]


@pytest.mark.slow
def test_generate_takes_beams_on_one_rank_and_a_chunked_prefill_on_the_other():
    options = [{"num_beams": 2}, {"prefill_chunk_size": 2}]
    results = on_attached_ranks(lambda model, _, rank: tokens(model, rank, 3, **options[rank]))
    assert results == [(tokens(WHOLE, rank, 3, **options[rank]), 5) for rank in range(2)]


@pytest.mark.parametrize("hook", ["register_forward_hook", "register_forward_pre_hook"])
def test_generate_leaves_the_step_to_a_hook_that_makes_it(hook):
    def body(model, balancer, rank):
        getattr(model, hook)(lambda *_: balancer.step())
        tokens(model, rank, 2 + 3 * rank)

    # A hook that steps before each pass leaves the last pass's step open.
    assert [steps for _, steps in on_attached_ranks(body)] == [5 + ("pre" in hook)] * 2


def test_generate_leaves_the_steps_to_a_program_whose_other_rank_calls_the_model_by_hand():
    def body(model, balancer, rank):
        served = [model(prompt(1)) for _ in range(3)] if rank else tokens(model, 0, 3)
        balancer.step()
        return served

    (served, steps), (_, other_steps) = on_attached_ranks(body)
    assert (served, steps, other_steps) == (tokens(WHOLE, 0, 3), 1, 1)


def test_a_rank_whose_generate_is_refused_serves_the_other_before_it_raises():
    def body(model, _, rank):
        if rank:
            return tokens(model, 1, 4)
        with pytest.raises(ValueError, match="nonsense"):
            tokens(model, 0, 4, nonsense=1)

    assert on_attached_ranks(body) == [(None, 4), (tokens(WHOLE, 1, 4), 4)]


@pytest.mark.slow
def test_ranks_that_generate_with_different_models_are_stopped():
    def body(group):
        models = [parallelize(copy.deepcopy(whole), group=group) for whole in wholes]
        with pytest.raises(EplbError, match="different models"):
            tokens(models[group.rank()], 0, 2)

    wholes = WHOLE, tiny_model("olmoe")
    on_ranks(2, body)


@pytest.mark.parametrize(("requests", "attention"), [(0, "sdpa"), pytest.param(1, "eager", marks=pytest.mark.slow)])
def test_generate_batch_does_not_strand_the_rank_with_more_requests(requests, attention):
    prompts = [[prompt(n)[0].tolist() for n in range(count)] for count in (requests, 3)]

    def body(model, _, rank):
        model.set_attn_implementation(attention)
        config = GenerationConfig(max_new_tokens=2 + 4 * rank, **GREEDY)
        return [out.generated_tokens for out in model.generate_batch(prompts[rank], config, BATCHING).values()]

    (few, steps), (many, other_steps) = on_attached_ranks(body)
    assert few == [tokens(WHOLE, n, 2) for n in range(requests)]
    assert many == [tokens(WHOLE, n, 6) for n in range(3)]
    assert steps == other_steps >= 6


def test_a_manager_without_requests_computes_for_the_others_while_experts_move():
    finished, expected = threading.Event(), tokens(WHOLE, 1, 6)

    def body(model, balancer, rank):
        send_plan(balancer)
        config = GenerationConfig(max_new_tokens=6, **GREEDY)
        with model.continuous_batching_context_manager(config, continuous_batching_config=BATCHING) as manager:
            for _ in range(200 * rank):
                moved = balancer.status()["plans_committed"]
                manager.add_request(prompt(1)[0].tolist())
                assert manager.get_result(timeout=60).generated_tokens == expected
                if moved:
                    finished.set()
                    break
            assert finished.wait(60)

    (_, steps), (_, other_steps) = on_attached_ranks(body)
    assert steps == other_steps >= 6


def test_continuous_batching_in_a_graph_is_refused():
    with pytest.raises(EplbError, match="use_cuda_graph"):
        parallelize(copy.deepcopy(WHOLE)).generate_batch([[3]], None, ContinuousBatchingConfig(use_cuda_graph=True))


def test_several_ranks_that_cannot_meet_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(EplbError, match="WORLD_SIZE is 2, but there is no process group"):
        load("anything")
