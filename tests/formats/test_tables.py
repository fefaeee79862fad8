import numpy as np
import pytest
from hypothesis import given, strategies as st
from load_files import as_csv, long_rows, skewed_load, wide_rows

from eplb import EplbError
from eplb.core._errors import FormatError
from eplb.formats import read_load

LOAD = skewed_load(steps=2, layers=3, experts=6, tokens=9000)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "load"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_load(path, **options)

    return read


def with_counts(rows, spell):
    first = 1 if rows[0][0] == "" else 3
    return [rows[0], *([*row[:first], *(spell(int(cell)) for cell in row[first:])] for row in rows[1:])]


SAVED = {
    "clean": as_csv,
    "byte-order mark": lambda rows: "\ufeff" + as_csv(rows),
    "utf-16": lambda rows: as_csv(rows, "\t").encode("utf-16"),
    "crlf": lambda rows: as_csv(rows).replace("\n", "\r\n"),
    "no last newline": lambda rows: as_csv(rows).rstrip(),
    "semicolons": lambda rows: "sep=;\n" + as_csv(rows, ";"),
    "tabs": lambda rows: as_csv(rows, "\t"),
    "spaces after commas": lambda rows: as_csv(rows, ", "),
    "quotes": lambda rows: as_csv([[f'"{cell}"' for cell in row] for row in rows]),
    "title": lambda rows: (
        "Token count by layer and expert\nZählung, 2026-03-01,,\n\n".encode("cp1252") + as_csv(rows).encode()
    ),
    "empty rows": lambda rows: as_csv([rows[0], [], *rows[1:3], [""] * len(rows[0]), *rows[3:], [" "], []]),
    "empty columns": lambda rows: as_csv([["", *row, "", ""] for row in rows]),
    "upper case": lambda rows: as_csv(rows).upper(),
    "floats": lambda rows: as_csv(with_counts(rows, "{:.1f}".format)),
    "three decimals": lambda rows: as_csv(with_counts(rows, "{:.3f}".format), ";"),
    "exponents": lambda rows: as_csv(with_counts(rows, "{:.6E}".format)),
    "decimal commas": lambda rows: as_csv(with_counts(rows, "{},00".format), ";"),
    "thousands": lambda rows: as_csv(with_counts(rows, '"{:,}"'.format)),
    "thousands in spaces": lambda rows: as_csv(with_counts(rows, lambda n: f"{n:,}".replace(",", "\xa0")), ";"),
    "columns reversed": lambda rows: as_csv([row[::-1] for row in rows]),
    "rows reversed": lambda rows: as_csv([rows[0], *rows[:0:-1]]),
    "header repeated": lambda rows: as_csv([*rows[:2], rows[0], *rows[2:]]),
    "totals and remarks": lambda rows: as_csv(
        [*rows, ["Total", *"9" * (len(rows[0]) - 1)], ["# end"], ["Saved by me"]]
    ),
    "extra column": lambda rows: as_csv([[*rows[0], "note"], *([*row, "fine"] for row in rows[1:])]),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_table_as_people_save_it_reads_like_a_clean_one(read, save):
    assert read(save(wide_rows(LOAD))).tolist() == LOAD.sum(0, keepdims=True).tolist()
    assert read(save(long_rows(LOAD))).tolist() == LOAD.tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Count,Expert ID,layer_idx\n7,1,0\n5,0,0\n", [[[5, 7]]]),
        ("layer,expert,count\n2,0,5\n2,1,7\n", [[[0, 0], [0, 0], [5, 7]]]),
        (",ep_0,ep_1\nlayer_1,5,7\n", [[[0, 0], [5, 7]]]),
        (",ep_1,ep_0\nlayer_0,7,5\n", [[[5, 7]]]),
        ("ep_0,ep_1\n5,7\n1,2\n", [[[5, 7], [1, 2]]]),
        (",0,1\n0,5,7\n1,1,2\n", [[[5, 7], [1, 2]]]),
        ("step,layer,e0,e1\n90,0,1,2\n10,0,5,7\n", [[[5, 7]], [[1, 2]]]),
        ("rank,layer,expert,count\n0,0,0,2\n1,0,0,3\n0,0,1,7\n1,0,1,0\n", [[[5, 7]]]),
        ("layer,0,1\n1,5,7\n", [[[0, 0], [5, 7]]]),
        ("# layer expert count\n0.0e+00 0.0e+00 5.0e+00\n0.0e+00 1.0e+00 7.0e+00\n", [[[5, 7]]]),
        ("layer_0,5,7\nlayer_1,1,2\n", [[[5, 7], [1, 2]]]),
        ("5.0e+00 7 1 2 3\n1 1 1 1 1\n", [[[5, 7, 1, 2, 3], [1, 1, 1, 1, 1]]]),
        ("layer,expert,count\n0,0,0.5\n0,1,1.125\n", [[[0.5, 1.125]]]),
    ],
)
def test_columns_and_rows_go_by_their_labels(read, text, expected):
    assert read(text).tolist() == expected


def test_experts_without_tokens_can_be_left_out(read):
    assert read("layer,expert,count\n0,2,5\n1,0,7\n", experts=4).tolist() == [[[0, 0, 5, 0], [7, 0, 0, 0]]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (",ep_0,ep_1\nlayer_0,0,0\n", "every count is zero"),
        (",ep_0,ep_1\n", "no rows"),
        (",ep_0,ep_1\nlayer_0,1,2\nlayer_1,3", "ragged or truncated: line 3"),
        (",ep_0,ep_1\nlayer_0,1,2\nlay", "ragged or truncated: line 3"),
        (",ep_0,ep_1\nlayer_0,1,2,3\n", "ragged: line 2"),
        (",ep_0,ep_1\n\nlayer_0,1,-2\n", "'-2' in line 3, column 3 .ep_1., is a negative count"),
        (",ep_0,ep_1\nlayer_0,1,nan\n", "not a number"),
        (",ep_0,ep_1\nlayer_0,1,=1+1\n", "not a number"),
        (",ep_0,ep_2\nlayer_0,1,2\n", "gap"),
        (",ep_0,ep_1\nlayer_0,1,2\nlayer_0,3,4\n", "ambiguous: line 3 repeats the ids of line 2"),
        (";ep_0;ep_1\nlayer_0;1.234;56\n", "ambiguous: the mark"),
        (";ep_0;ep_1\nlayer_0;1.5;2,5\n", "another notation"),
        ("layer,expert,count\n0,0,1\n0,1,2\n1,0,3\n", "truncated"),
        ("layer,expert,count\n0,1,1\n0,2,2\n1,1,3\n1,2,4\n", "numbered from 1"),
        ("layer,expert,count\n0,-1,1\n", "negative id"),
        ("layer,expert,count\n0,1.5,1\n", "not an id"),
        ("layer,expert,count\n0,0,1\n0,200000000,1\n", "too large"),
        ("layer,expert,count,tokens\n0,0,1,2\n", "ambiguous: two columns"),
        ("0,0,5\n0,1,7\n", "ambiguous: without a header"),
        ("0,9,9,9,9\n1,9,9,9,9\n2,9,9,9,9\n", "ambiguous: without a header"),
        ("a,b,c,d,e\n0,0,0,1,7\n", "header 'a,b,c,d,e' is not known"),
        ("step,layer,expert\n0,0,0\n0,1,2\n0,1,3\n", "header 'step,layer,expert' is not known"),
        ("layer,expert,count\n0,0,1\n#DIV/0!,1,2\n", "line 3.*not an id"),
        ("Dear reader,\nthis is a letter.\n", "not a load"),
    ],
)
def test_bad_table_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(EplbError, match=cause):
        read(text)


@given(
    st.sampled_from([wide_rows, long_rows]),
    st.integers(0, 200),
    st.integers(0, 9),
    st.text(',;\t\n" .-e09#', max_size=4),
)
def test_damaged_table_gives_a_load_or_our_error(tmp_path_factory, rows, at, cut, insert):
    text = as_csv(rows(LOAD))
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_text(text[:at] + insert + text[at + cut :])
    try:
        load = read_load(path)
    except EplbError as error:
        assert str(path) in str(error)
    else:
        assert load.ndim == 3 and np.isfinite(load).all() and load.min() >= 0


def test_table_with_a_row_per_expert_is_not_read_sideways(tmp_path):
    path = tmp_path / "load.csv"
    path.write_text("expert,0,1\n0,5,6\n1,8,9\n2,1,2\n")
    with pytest.raises(FormatError, match="Transpose"):
        read_load(path)
    path.write_text("expert,0,1\nlayer_0,5,6\nlayer_1,8,9\n")
    assert read_load(path).tolist() == [[[5, 6], [8, 9]]]
