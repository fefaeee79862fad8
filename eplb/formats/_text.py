"""Writing names so that a spreadsheet or a plot shows them as text, whatever they hold."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

from eplb.core import atomic_write

# Where a spreadsheet may start a cell: some split at semicolons or tabs whatever the file's own delimiter is.
_FORMULA = re.compile(r"(?:^|(?<=[;\t\r\n]))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_LONGEST_LABEL = 80


def write_table(path: str | Path, rows: Sequence[Mapping[str, Any]], first: Sequence[str] = ()) -> None:
    """Save `rows` as CSV, with a column for each key, starting with `first`.

    Numbers stay numbers. Text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    names = list(dict.fromkeys([*first, *(name for row in rows for name in row)]))
    text = io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows([_cell(value) for value in line] for line in lines)
    with atomic_write(path) as file:
        # A file's name need not be valid Unicode.
        file.write(text.getvalue().encode(errors="replace"))


def plot_text(text: str) -> str:
    """A label that matplotlib draws as it is: no mathematics, no hidden legend entry, and nothing that breaks SVG."""
    shown = "".join(letter if letter.isprintable() else "?" for letter in text)
    if len(shown) > _LONGEST_LABEL:
        shown = f"{shown[: _LONGEST_LABEL // 2 - 3]}...{shown[-_LONGEST_LABEL // 2 :]}"
    # A legend leaves out every label that starts with an underscore.
    return " " * shown.startswith("_") + shown.replace("$", r"\$")


def _cell(value: Any) -> Any:
    return value if value is None or isinstance(value, Number) else _FORMULA.sub("'", str(value))
