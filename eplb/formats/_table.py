"""CSV loads: wide, with a row per layer and a column per expert, and long, with a row per count."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from eplb.core import FormatError
from eplb.formats._cells import DELIMITERS, Cells, is_number, label_number, split_rows, tidy
from eplb.formats._limits import check_shape
from eplb.formats._trace import Trace, guessed_experts, zero_load

_ID = r"(id|idx|index|no|number)?"
_ROLES = {
    "step": re.compile(rf"(step|iter|iteration|pass|forwardpass|batch|window){_ID}"),
    "layer": re.compile(rf"(moe)?layers?{_ID}"),
    "expert": re.compile(rf"(logical)?experts?{_ID}"),
    "rank": re.compile(rf"(ep)?(rank|gpu|device){_ID}"),
    "count": re.compile(r"(logical|token|activation)?counts?|(num|n)?tokens|load|hits|activations"),
}
_EXPERT_COLUMN = re.compile(r"(?:e|ep|exp|expert)[ _.-]?(\d{1,6})")
_TITLE_LINES = 50
_FORMS = (
    "Expected a header such as `,ep_0,ep_1,...` above a row per layer, or `layer,expert,count` with optional `step`."
)


@dataclass(frozen=True)
class _Header:
    line: int  # rows up to and including the header
    delimiter: str
    names: list[str]
    roles: dict[str, int]
    expert_columns: list[int]  # in order of expert; none in the long form


def read_table(text: str, experts: int | None) -> Trace:
    try:
        header = _find_header(text)
        cells = Cells.read(text, header.delimiter, header.names, header.line)
    except csv.Error as error:
        raise FormatError(f"it is not a table ({error}). {_FORMS}") from error
    return _wide(cells, header) if header.expert_columns else _long(cells, header.roles, experts)


def _find_header(text: str) -> _Header:
    for row in _first_rows(text):
        if header := _named_header(*row):
            return header
    above: dict[str, list[str]] = {}
    for line, delimiter, names in _first_rows(text):
        filled = [column for column, name in enumerate(names) if name]
        columns = [column for column in filled if is_number(names[column])]
        labels = [names[column] for column in filled[: len(filled) - len(columns)]]
        layer_label = len(labels) == 1 and labels[0].startswith("layer") and label_number(labels[0]) is not None
        if len(columns) > 1 and columns == filled[len(labels) :] and (layer_label or all(map(_role, labels))):
            if len(above.get(delimiter, ())) == len(filled):
                raise FormatError(f"its header {delimiter.join(above[delimiter])[:80]!r} is not known. {_FORMS}")
            ids = [label_number(names[column]) for column in columns]
            if not layer_label and _in_turn(ids) and (ids[0] == 0 or columns[0] > 0):
                return _Header(line, delimiter, names, _roles(names, line), columns)
            if not layer_label and (labels or len(columns) <= 4):
                raise FormatError(f"it is ambiguous: without a header, its columns may be ids or counts. {_FORMS}")
            return _Header(line - 1, delimiter, [""] * len(names), {}, columns)
        above[delimiter] = [names[column] for column in filled]
    raise FormatError(f"it is not a load in any format that eplb knows. {_FORMS}")


def _first_rows(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines that is not empty, cut at each delimiter."""
    for line, match in enumerate(itertools.islice(re.finditer(r"[^\n]*\n?", text), _TITLE_LINES), 1):
        for delimiter in DELIMITERS:
            names = [tidy(cell) for cell in next(split_rows(match[0][: 1 << 20].lstrip("#"), delimiter), [])]
            if any(names):
                yield line, delimiter, names


def _named_header(line: int, delimiter: str, names: list[str]) -> _Header | None:
    roles = [_role(name) for name in names]
    # With spaces as the delimiter, a title such as "token count by layer and expert" has these words too.
    if {"layer", "expert", "count"} <= set(roles) and (delimiter != " " or all(roles)):
        return _Header(line, delimiter, names, _roles(names, line), [])
    numbered = sorted((int(m[1]), column) for column, name in enumerate(names) if (m := _EXPERT_COLUMN.fullmatch(name)))
    if len(numbered) < 2:
        return None
    if not _in_turn([expert for expert, _ in numbered]):
        raise FormatError(f"the expert columns of line {line} have a gap or a repeat. Give each expert one column.")
    return _Header(line, delimiter, names, _roles(names, line), [column for _, column in numbered])


def _in_turn(ids: list[int | None]) -> bool:
    return ids in (list(range(len(ids))), list(range(1, len(ids) + 1)))


def _role(name: str) -> str | None:
    letters = re.sub(r"\([^()]*\)|[\W_]", "", name)
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(letters)), None)


def _roles(names: list[str], line: int) -> dict[str, int]:
    found = [(role, column) for column, name in enumerate(names) if (role := _role(name))]
    if len(dict(found)) < len(found):
        raise FormatError(f"it is ambiguous: two columns of line {line} mean the same. Keep one.")
    return dict(found)


def _wide(cells: Cells, header: _Header) -> Trace:
    counts = cells.numbers(header.expert_columns)
    roles = dict(header.roles)
    # `expert,0,1` above `0,...` has a row per expert; above `layer_0,...`, the word only names the columns.
    if roles.keys() & {"expert", "layer"} == {"expert"} and "layer" not in cells.words[cells.codes[0, roles["expert"]]]:
        raise FormatError(f"it is ambiguous: its rows seem to be experts rather than layers. Transpose it. {_FORMS}")
    if "layer" not in roles:
        first, taken = min(header.expert_columns), {*roles.values(), *header.expert_columns}
        unnamed = [column for column in range(first, len(header.names)) if not header.names[column]]
        labels = [c for c in (*reversed(range(first)), *unnamed) if c not in taken and not cells.is_empty(c)]
        if labels:
            roles["layer"] = labels[0]
        elif roles.keys() & {"step", "rank"}:
            raise FormatError(f"it has no layer column. {_FORMS}")
        elif not any(header.names) and len(counts) > 2 and (np.diff(counts[:, 0]) == 1).all():
            raise FormatError(f"it is ambiguous: without a header, its first column may be ids or counts. {_FORMS}")
    layers = cells.labels(roles["layer"]) if "layer" in roles else np.arange(len(counts))
    steps = _steps(cells, roles, layers, np.zeros_like(layers))
    load = zero_load(steps.max() + 1, layers.max() + 1, counts.shape[1] - 1, named=counts.size)
    np.add.at(load, (steps, layers), counts)
    return Trace(load)


def _long(cells: Cells, roles: dict[str, int], width: int | None) -> Trace:
    layers, experts = cells.labels(roles["layer"]), cells.labels(roles["expert"])
    counts = cells.numbers([roles["count"]])[:, 0]
    steps = _steps(cells, roles, layers, experts)
    load = zero_load(steps.max() + 1, layers.max() + 1, experts.max(), width, named=len(counts))
    np.add.at(load.reshape(-1), np.ravel_multi_index((steps, layers, experts), load.shape), counts)
    notes = []
    if width is None:
        width = load.shape[2]
        rows = len(load) * np.count_nonzero(np.bincount(layers))
        if experts.min() == 1 and len(counts) == rows * (width - 1) > 1:
            raise FormatError(
                "it is ambiguous: its experts seem to be numbered from 1. "
                "Number them from 0, or give --experts if expert 0 really had no tokens."
            )
        if len(counts) < rows * width:
            notes.append(guessed_experts(width))
    return Trace(load, tuple(notes), guessed=bool(notes))


def _steps(cells: Cells, roles: dict[str, int], layers: np.ndarray, experts: np.ndarray) -> np.ndarray:
    """Each row's step, counted from 0, once no row repeats another and none is missing from the end."""
    step, rank = (
        np.unique(cells.labels(roles[role], 10**18), return_inverse=True)[1] if role in roles else np.zeros_like(layers)
        for role in ("step", "rank")
    )
    ids = (step, layers - layers.min(), experts, rank)
    shape = tuple(int(column.max()) + 1 for column in ids)
    check_shape(shape)
    keys = np.ravel_multi_index(ids, shape)
    rising = (np.diff(keys) > 0).all()
    if rising and keys[-1] == len(keys) - 1 and len(keys) < np.prod(shape):
        raise FormatError(
            f"it looks truncated: it lists every count up to line {cells.lines[-1]}, then stops short. "
            "Copy it again, or add the missing rows with counts of 0."
        )
    if not rising:
        order = np.argsort(keys, kind="stable")
        if len(twice := np.flatnonzero(np.diff(keys[order]) == 0)):
            first, second = cells.lines[order[twice[0] : twice[0] + 2]]
            raise FormatError(
                f"it is ambiguous: line {second} repeats the ids of line {first}. Remove one, or add a step column."
            )
    return step
