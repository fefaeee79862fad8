"""The router's choices are told from counts, and only those of real tokens are counted."""

import base64
import io
import json

import numpy as np
import pytest
import torch

from eplb import EplbError
from eplb.formats import prepare_loads, read_load, read_trace


def routed(tokens=64, layers=3, k=4, experts=16, seed=0, skew=0.0):
    random = np.random.default_rng(seed)
    preference = skew * random.normal(size=(layers, experts))
    return np.argsort(random.gumbel(size=(tokens, layers, experts)) + preference)[..., ::-1][..., :k].copy()


def totals(ids, experts=16):
    return (ids[..., None] == np.arange(experts)).sum((0, 2)).tolist()


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def response(ids):
    return {"choices": [{"routed_experts": ids if ids is None else base64.b64encode(npy(ids)).decode()}]}


IDS = routed()
SAVED = {
    "npy": lambda path, ids: path.write_bytes(npy(ids.astype(np.uint8))),
    "sorted": lambda path, ids: path.write_bytes(npy(np.sort(ids))),
    "batches": lambda path, ids: path.write_bytes(npy(ids.reshape(2, -1, *ids.shape[1:]))),
    "tensor": lambda path, ids: torch.save(torch.tensor(ids), path),
    "named tensor": lambda path, ids: torch.save({"routed_experts": torch.tensor(ids), "x": torch.ones(2, 2)}, path),
    "tensor a request": lambda path, ids: torch.save([{"routed_experts": p} for p in torch.tensor(ids).split(9)], path),
    "tensor a token": lambda path, ids: torch.save({"layers": list(torch.tensor(ids))}, path),
    "json": lambda path, ids: path.write_text(json.dumps(ids.tolist())),
    "lines": lambda path, ids: path.write_text(lines({"routed_experts": token} for token in ids.tolist())),
    "responses": lambda path, ids: path.write_text(lines(map(response, [ids[:9], None, ids[9:]]))),
    "by layer": lambda path, ids: path.write_text(json.dumps(dict(enumerate(ids.swapaxes(0, 1).tolist())))),
    "by module": lambda path, ids: torch.save(
        {f"model.layers.{layer}.mlp": torch.tensor(ids[:, layer]) for layer in range(ids.shape[1])}, path
    ),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ids"


def prepared(*paths, **options):
    return prepare_loads([read_trace(path, **options) for path in paths], paths, None, None)


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_ids_are_counted_however_they_were_saved(path, save):
    save(path, IDS)
    assert read_load(path).sum(0).tolist() == totals(IDS)
    assert read_load(path, experts=20).sum(0).tolist() == totals(IDS, 20)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((32, 58, 8, 256), (0, 1, 2)),
        ((300, 4, 2, 8), (1, 0, 2)),
        ((90, 3, 1, 16), (0, 1, 2)),
        ((90, 1, 2, 8), (0, 1, 2)),
    ],
    ids=["many experts", "layers first", "top-1", "one layer"],
)
def test_ids_of_other_models_are_recognised(path, shape, axes):
    ids = routed(*shape, skew=1.0)
    path.write_bytes(npy(ids.transpose(axes)))
    assert read_load(path).sum(0).tolist() == totals(ids, ids.max() + 1)


def test_long_list_of_one_layers_ids_is_recognised(path):
    ids = routed(5000, 1)
    path.write_bytes(npy(ids[:, 0]))
    assert read_load(path).sum(0).tolist() == totals(ids)


@pytest.mark.parametrize("steps", [1, 3, 200])
@pytest.mark.parametrize("tokens", [2, 30, 5000])
@pytest.mark.parametrize("experts", [2, 4, 8])
def test_counts_of_few_experts_are_not_taken_for_ids(path, steps, tokens, experts):
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.ones(experts), 6)
    for counts in (
        random.multinomial(tokens, shares, (steps, 6)),
        random.poisson(tokens * shares, (steps, 6, experts)),
    ):
        path.write_bytes(npy(counts))
        assert read_load(path).tolist() == counts.tolist()


def test_array_too_small_to_tell_comes_with_a_note_that_the_experts_settle(path):
    path.write_bytes(npy(IDS[:1]))
    assert "could be each token's top-k ids" in read_trace(path).notes[0]
    assert read_load(path, experts=16).tolist() == [totals(IDS[:1])]


@pytest.mark.parametrize("k", [1, 4])
@pytest.mark.parametrize("save", ["npy", "lines", "by layer"])
def test_zeros_of_dense_layers_are_no_tokens_for_expert_0(path, save, k):
    ids = np.insert(IDS[..., :k], [0, 2], 0, axis=1)
    SAVED[save](path, ids)
    recorded = prepared(path, experts=16)
    assert recorded.layer_ids == (1, 2, 4) and recorded.counts.sum(0).tolist() == totals(IDS[..., :k])
    assert "layers 0, 3: taken as dense" in recorded.notes[-1]


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_failed_capture_is_refused(path, save):
    save(path, 0 * IDS)
    with pytest.raises(EplbError, match=r"capture failed|every count is zero"):
        read_load(path)


@pytest.mark.parametrize("filling", [0, 255])
def test_tokens_that_were_not_captured_are_left_out_and_said(path, filling, caplog):
    SAVED["npy"](path, np.concatenate([np.full_like(IDS, filling), IDS]))
    assert read_load(path).sum(0).tolist() == totals(IDS)
    assert "192 of 384 choices" in caplog.text


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_warm_up_and_padding_tokens_are_left_out_and_said(path, save):
    dummy = routed(1, seed=1)
    save(path, np.concatenate([dummy.repeat(200, 0), IDS[:30], dummy.repeat(2, 0), IDS[30:]]))
    recorded = prepared(path)
    assert recorded.counts.sum(0).tolist() == totals(IDS) and "202 tokens come in long runs" in recorded.notes[0]


def test_log_of_warm_up_alone_is_refused(path):
    SAVED["lines"](path, IDS[:1].repeat(64, 0))
    with pytest.raises(EplbError, match="all choose identical experts"):
        read_load(path)


@pytest.mark.parametrize("shape", [(1, 1, 4), (1, 2, 4), (1, 2, 8), (2, 2, 8)])
@pytest.mark.parametrize("skew", [0.0, 1.0, 3.0])
def test_real_tokens_that_choose_alike_by_chance_are_kept(path, shape, skew):
    ids = routed(20_000, *shape, skew=skew)
    torch.save({"topk_ids": torch.tensor(ids)}, path)
    assert read_load(path).sum() == ids.size


def test_warm_up_steps_of_a_log_do_not_change_the_advice(cli, path):
    even = [[0, 2], [1, 3], [0, 3], [1, 2]] * 2
    path.write_text(lines({"step": n, "layer": 0, "topk_ids": [[0, 1]] * 8 if n < 6 else even} for n in range(12)))
    advice = json.loads(cli("advise", path, "--ranks", 2, "--json")[1])
    assert (advice["verdict"], advice["steps"]) == ("off", 6) and "identical" in advice["notes"][0]


def test_warm_up_steps_among_counts_are_left_out_and_said(path):
    real = [totals(routed(tokens, seed=tokens)) for tokens in (1, 9, 64)]
    warm_up = [totals(IDS[:1].repeat(tokens, 0)) for tokens in (512, 8)]
    path.write_text(json.dumps({"logical_count": warm_up + real}))
    recorded = prepared(path)
    assert recorded.counts.tolist() == real and "2 of 5 steps" in recorded.notes[-1]
    path.write_text(json.dumps({"logical_count": warm_up}))
    assert "record it again" in prepared(path).notes[-1]


def test_requests_that_reach_different_experts_are_joined(path):
    other = path.with_name("other")
    SAVED["npy"](path, IDS)
    SAVED["npy"](other, routed(experts=12))
    assert prepared(other, path).counts.shape == (2, 3, 16)


def test_totals_may_be_keyed_by_layer(path):
    path.write_text('{"layer_2": [5, 6, 7], "layer_1": [1, 2, 3]}')
    assert read_load(path).tolist() == [[[0, 0, 0], [1, 2, 3], [5, 6, 7]]]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({"layers": [[1, 1, 2]]}, "chooses expert 1 twice in layer 0"),
        ({"meta_info": {"routed_experts": "AAAAAA=="}}, "without its shape, as SGLang"),
        ({"routed_experts": "?"}, "not base64"),
        ({step: [[1, 5], [2, 4], [6, 0]] for step in range(2)}, "equal sums"),
    ],
)
def test_what_cannot_be_ids_is_refused_with_its_cause(path, document, cause):
    path.write_text(json.dumps(document))
    with pytest.raises(EplbError, match=cause):
        read_load(path)
