"""The live slots are the truth: whenever and however they are written, no move brings old weights back."""

import numpy as np
import pytest
import torch
from slot_engine import SlotEngine
from thread_ranks import Engine, on_ranks, random_layout, wait_until

from eplb import EplbError, LayoutError
from eplb.worker import _memory, _staging, fingerprints


def through_data(layer):
    layer.experts.down.data.mul_(-2)


def past_torch(layer):
    layer.experts.down.detach().numpy()[:] *= -2


def into_new_storage(layer):
    layer.experts.down.data = layer.dispatcher.state.owner["down"] = layer.experts.down.data * -2


@pytest.mark.parametrize("source", ["auto", "host", "peer"])
@pytest.mark.parametrize("write", [through_data, past_torch, into_new_storage])
def test_a_write_at_any_step_of_a_plan_is_what_all_later_passes_see(source, write):
    def body(group):
        engine = Engine(group, layers=2, dispatch="static")
        with engine.attach(source=source, vote_every=1) as balancer:
            for steps in range(6):
                with balancer.paused():  # so that the host copy is good again
                    pass
                engine.send(engine.plan(steps))
                engine.wait_staged()
                for _ in range(steps):
                    engine.serve(1)
                    wait_until(lambda: not balancer._migration._has_work())
                engine()
                for layer, whole in zip(engine.layers, engine.whole, strict=True):
                    write(layer), whole.down.mul_(-2)
                balancer.step()
                engine.serve_until(steps + 1)
                engine()

    on_ranks(2, body)


def test_storage_that_is_replaced_before_every_step_does_not_hold_up_a_plan():
    def body(group):
        engine = Engine(group, layers=1, dispatch="static")
        with engine.attach() as balancer:
            engine.send(engine.plan(1))
            while not balancer.status()["plans_committed"]:
                [layer] = engine.layers
                layer.experts.down.data = layer.dispatcher.state.owner["down"] = layer.experts.down.data.clone()
                balancer.step()
                engine()

    on_ranks(2, body)


def test_a_tensor_that_changes_at_each_step_is_named(monkeypatch):
    def body(group):
        engine = SlotEngine(group)
        with engine.attach() as balancer:
            balancer.propose(random_layout((2, 2, 4), 6, 1))
            while not any(balancer._slots.membership.gather("w of layer" in balancer.status()["last_error"])):
                engine.slots += 1
                balancer.step()
            return balancer.status()["version"]

    monkeypatch.setattr(_staging, "_MOST_OVERTAKEN", 3)
    assert on_ranks(2, body) == [0, 0]


def test_a_tensor_that_appears_later_moves_too():
    def body(group):
        engine = Engine(group, layers=1, dispatch="static")
        with engine.attach() as balancer:
            scale = engine.layers[0].dispatcher.state.owner["scale"] = torch.tensor(engine.layout[0, engine.rank])
            engine.send(engine.plan(1))
            engine.serve_until(1)
            assert scale.tolist() == balancer.layout[0, engine.rank].tolist()

    on_ranks(2, body)


def test_a_hosts_ranks_exchange_no_expert_over_gloo_unless_they_cannot_share_memory(monkeypatch, caplog):
    sent, start = [], _staging.start_exchange
    monkeypatch.setattr(_staging, "start_exchange", lambda group, *both: sent.extend(both[0]) or start(group, *both))

    def body(group):
        engine = Engine(group, dispatch="static")
        with engine.attach(source="peer"):
            engine.send(engine.plan(1))
            engine.serve_until(1)
            engine()

    on_ranks(3, body)
    assert not sent
    mapping = _memory.SharedBytes._map
    monkeypatch.setattr(_memory.SharedBytes, "_map", lambda *a: "permission denied" if a[-1] else mapping(*a))
    on_ranks(3, body)
    assert sent and "permission denied" in caplog.text


class Scaled(SlotEngine):
    def __init__(self, group):
        super().__init__(group)
        self.scales = self.slots[..., 0] + 1

    def weights(self, layer):
        return {"w": self.slots[layer], "scale": self.scales[layer]}


def test_scales_that_belong_to_a_rank_are_not_filled():
    def body(group):
        engine = Scaled(group)
        own = engine.scales.mul_(1 + group.rank()).clone()
        with pytest.raises(EplbError, match=r"scale of expert 3 of layer 0 on rank 1.*may belong to the rank"):
            engine.attach(replicas="fill")
        assert own.equal(engine.scales)
        engine.is_dummy = True
        engine.attach(replicas="fill").close()
        return not group.rank() or not own.equal(engine.scales)

    assert all(on_ranks(2, body))


@pytest.mark.parametrize("rule", [None, "warn", "refuse"])
def test_replicas_that_differ_stop_an_attach_and_after_a_reload_every_step(rule):
    def body(group):
        engine = Engine(group, layers=1)
        down = engine.layers[0].experts.down.data
        down += engine.rank
        with pytest.raises(EplbError, match="replicas differ"):
            engine.attach(replicas=rule)
        engine.layers[0].dispatcher.load("down", engine.whole[0].down)
        with engine.attach(replicas=rule) as balancer:
            with pytest.raises(EplbError, match="replicas differ"), balancer.paused():
                down += engine.rank
            with pytest.raises(LayoutError, match="replicas differ"):
                balancer.step()
            with balancer.paused():
                engine.layers[0].dispatcher.load("down", engine.whole[0].down)
            engine.serve(2)

    on_ranks(2, body)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(4, 6), (64, 64), (250, 301)])
def test_a_fingerprint_follows_the_bytes_and_their_order_but_not_the_strides(dtype, shape):
    weights = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    others = [-weights, weights.flip(0), weights.flip(1), weights.roll(len(weights) // 2, 0), weights.T.contiguous()]
    for place in np.random.default_rng(0).choice(weights.numel(), 20, replace=False).tolist():
        others.append(weights.clone())
        others[-1].view(-1).view(torch.uint8)[place * weights.element_size()] ^= 1
    assert len(set(fingerprints([weights, *others]))) == 1 + len(others)
    shifted = torch.cat([weights.new_zeros(1), weights.flatten()])[1:]
    assert len(set(fingerprints([weights, weights.T.contiguous().T, shifted]))) == 1
