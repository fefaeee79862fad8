"""Predictions beside published runs, and the figures that the command and the manual give for them."""

import sys
from importlib import import_module
from pathlib import Path

import pytest

from eplb.sizing._accuracy import CHECKED_DEVICES, expected_error

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def validation():
    sys.path.insert(0, str(ROOT / "benchmarks"))
    try:
        return import_module("validate_sizing")
    finally:
        sys.path.pop(0)


def test_the_printed_error_is_that_on_the_unfitted_runs(validation):
    together, apart = validation.rows(True, "held out"), validation.rows(False, "held out", "further")
    assert 2 * len(together + apart) >= len(validation.ROWS)
    assert expected_error("aggregated", None) == validation.spread(validation.error(r, engine=None) for r in together)
    assert expected_error("aggregated", "vllm") == validation.spread(map(validation.error, together))
    assert expected_error("decode", None) == validation.spread(map(validation.error, apart))
    assert {row["device"] for row in together + apart} == CHECKED_DEVICES


def test_every_tuned_deployment_that_really_ran_fits_in_memory(validation):
    published = sys.modules["published_runs"]
    assert [row["name"] for row in published.PUBLISHED["rows"] if not published.price(row).fits] == []


def test_the_ratio_formula_gives_deepseeks_fleet_from_its_stated_rates(validation):
    assert validation.deepseek_nodes() == pytest.approx(226.9, abs=0.05)


@pytest.mark.slow
def test_the_docs_show_the_current_predictions(validation):
    page = (ROOT / "docs" / "sizing-validation.md").read_text()
    assert [table for table in validation.tables() if table not in page] == []
