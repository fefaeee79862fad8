"""Small files cannot stand for enormous ones, and names that we write stay text."""

import csv
import io
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

from eplb.core import FormatError, atomic_write
from eplb.formats import parse_yaml, plot_text, write_table


def tree(leaf, branch, levels=10):
    return f"a0: &a0 {leaf}\n" + "".join(f"a{n}: &a{n} {branch(f'*a{n - 1}')}\n" for n in range(1, levels))


@pytest.mark.parametrize("loader", [None, yaml.SafeLoader])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: &a [*a, *a]", "refers to itself"),
        ("a: &a 1\nb: &a {c: *a}", "refers to itself"),
        ("a: *b", "or to nothing"),
        (tree("[1, 1]", lambda alias: f"[{', '.join([alias] * 10)}]"), "too large"),
        (tree("{k: 1}", lambda alias: f"{{<<: [{', '.join([alias] * 10)}]}}", 8), "too large"),
        (tree("x" * 20000, lambda alias: f"[{', '.join([alias] * 10)}]", 4), "too large"),
        (tree("1", lambda alias: f"[{alias}]", 40), "nested too deeply"),
        ("[" * 1000, "nested too deeply"),
        ("a: !!bool perhaps", "wrong tag"),
    ],
    ids=range(9),
)
def test_yaml_is_bounded_before_its_aliases_are_expanded(text, cause, loader):
    with pytest.raises(FormatError, match=cause):
        parse_yaml(text, loader)


def test_ordinary_aliases_and_merges_are_read():
    text = "base: &b {x: 1, y: 2}\nmore: &m {x: 5, z: 6}\nrow: &r [1, 2]\nuse: {<<: [*b, *m], Y: 3, r: *r}"
    assert parse_yaml(text)["use"] == {"x": 1, "y": 3, "z": 6, "r": [1, 2]}


@pytest.mark.parametrize("number", ["9" * 400, "0x" + "f" * 400, "1" + ":59" * 400], ids=range(3))
def test_enormous_yaml_number_is_refused_with_its_line(number):
    with pytest.raises(FormatError, match="line 2 has an enormous number"):
        parse_yaml(f"a: 1\nb: {number}")


def test_yaml_error_does_not_quote_the_line():
    with pytest.raises(FormatError, match="line 2") as error:
        parse_yaml("a: 1\nkey: hunter2: x")
    assert "hunter2" not in str(error.value)


def test_table_holds_no_formula_and_keeps_its_numbers(tmp_path):
    names = ["=1+1", "+a", "-a", "@SUM(1)", " =1", "\t=1", "a;=1"]
    write_table(tmp_path / "t.csv", [{"=name": name, "gain": np.float64(-0.5), "plain": "a-b"} for name in names])
    for delimiter in ",;\t":
        rows = list(csv.reader(io.StringIO((tmp_path / "t.csv").read_text()), delimiter=delimiter))
        assert not [cell for row in rows for cell in row if cell.strip()[:1] in set("=+-@") and cell != "-0.5"]
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "'=1+1,-0.5,a-b"


def test_plot_shows_any_name_as_it_is():
    import matplotlib
    from matplotlib.figure import Figure

    figure, file = Figure(), io.BytesIO()
    for name in ("a $\\foo$", "_mine", "bell\x07\udc80", "x" * 5000):
        figure.gca().plot([0, 1], label=plot_text(name))
    figure.legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg")
    shown = {text.strip() for text in ElementTree.fromstring(file.getvalue()).itertext()}
    assert {"a $\\foo$", "_mine", "bell??", "x" * 37 + "..." + "x" * 40} <= shown


def test_longest_legal_name_is_written_and_a_longer_one_refused(tmp_path):
    with atomic_write(tmp_path / ("x" * 255)) as file:
        file.write(b"1")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"1"]
    with pytest.raises(FormatError, match="too long"), atomic_write(tmp_path / ("x" * 256)):
        pass
