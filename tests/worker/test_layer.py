import numpy as np
import pytest
import torch
from thread_ranks import HIDDEN, Engine, on_ranks, same_sets

import eplb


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
