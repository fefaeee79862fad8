"""Delimited text as people save it: rows of cells, and the numbers in them."""

import csv
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from eplb.core import FormatError
from eplb.formats._limits import MAX_COUNTS, check_shape

DELIMITERS = ",;\t| "

_LABEL = re.compile(r"(?:[^\W\d]\D*)?(\d{1,18})(?:[.,]0+)?(?:[.\s_][^\d]*)?")
# Not a spreadsheet's #DIV/0!, #N/A or ####, which stand where a value should.
_COMMENT = re.compile(r"(?!#[\w/]+[!?]$|#n/a$|##+$)#.*")
_SUMMARY = re.compile(rf"{_COMMENT.pattern}|(grand |sub)?(totals?|sum|mean|average)\b\D*")
_GROUP_SPACE = re.compile(r"(?<=\d)[ \xa0\u202f\u2009'\u2019_](?=\d{3}(?!\d))")
_POINT = re.compile(r"[-+]?(([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d+)(\.\d*)?|\.\d+)(e[-+]?\d+)?")
_COMMA = re.compile(r"[-+]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)(e[-+]?\d+)?")


def split_rows(text: str, delimiter: str) -> Iterator[list[str]]:
    lines = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
    if delimiter == " ":
        return (line.split() for line in lines)
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def tidy(cell: str) -> str:
    # Spreadsheets protect a cell as ='12' or '12.
    return cell.strip().strip("\ufeff\u200b='\"").strip().lower().replace("\u2212", "-")


def label_number(word: str) -> int | None:
    """3 from `3`, `3.0`, `3e+00`, `layer_3` or `model.layers.3.mlp`."""
    if re.fullmatch(r"\d(\.\d*)?e\+?\d\d?", word):
        return int(float(word)) if float(word).is_integer() else None
    match = _LABEL.fullmatch(word)
    return int(match[1]) if match else None


def is_number(word: str) -> bool:
    word = _GROUP_SPACE.sub("", word)
    return bool(_POINT.fullmatch(word) or _COMMA.fullmatch(word))


@dataclass(frozen=True, eq=False)
class Cells:
    """A table's body. Each distinct word is stored and parsed once, which keeps millions of rows quick and small."""

    codes: np.ndarray  # [rows, columns] into `words`; 0 is the empty cell
    words: list[str]
    lines: np.ndarray  # [rows]: where each stands in the file
    header: Sequence[str]
    delimiter: str

    @classmethod
    def read(cls, text: str, delimiter: str, header: Sequence[str], skip: int) -> "Cells":
        """The rows after the first `skip`, without empty rows, remarks, totals and repeats of the header."""
        width = len(header)
        index: defaultdict[str, int] = defaultdict(itertools.count(1).__next__, {"": 0})
        rows = itertools.islice(split_rows(text, delimiter), skip, None)
        blocks, lines, line = [np.zeros(0, np.int32)], [np.zeros(0, np.int64)], skip + 1
        while block := list(itertools.islice(rows, max(1, 2048 // width))):
            numbers: Sequence[int] | np.ndarray = np.arange(line, line + len(block))
            line += len(block)
            if set(map(len, block)) != {width}:
                fitted = {n: _fit(row, width, n) for n, row in zip(numbers, block, strict=True) if any(row)}
                numbers, block = list(fitted), list(fitted.values())
            blocks.append(np.fromiter(map(index.__getitem__, itertools.chain.from_iterable(block)), np.int32))
            lines.append(np.asarray(numbers, np.int64))
            check_shape((len(blocks), max(width, 2048)))
        words = [tidy(word) for word in index]
        codes = np.concatenate(blocks).reshape(-1, width)

        def holds(test: Callable[[str], object], cells: np.ndarray) -> np.ndarray:
            return np.array([bool(test(word)) for word in words])[cells]

        filled = holds(bool, codes)
        first = codes[np.arange(len(codes)), filled.argmax(1)]
        count = filled.sum(1)
        remark = (count == 1) & holds(lambda word: " " in word and not re.fullmatch(r"\w+ \d+", word), first)
        names = {name for name in header if name and not is_number(name)}
        repeat = holds(names.__contains__, codes).sum(1) >= max(len(names), 1)
        keep = (count > 0) & ~remark & ~repeat & ~holds(_SUMMARY.fullmatch, first)
        if not keep.any():
            raise FormatError("it has a header but no rows of counts. It may be truncated.")
        return cls(codes[keep], words, np.concatenate(lines)[keep], header, delimiter)

    def is_empty(self, column: int) -> bool:
        return not any(self._distinct([column]).values())

    def labels(self, column: int, largest: int = MAX_COUNTS) -> np.ndarray:
        """The ids in one column."""
        values = np.zeros(len(self.words), np.int64)
        for code, word in self._distinct([column]).items():
            number = label_number(word)
            if number is None or number > largest:
                raise self._fault(code, [column], "a negative id" if re.match(r"-\d", word) else "not an id")
            values[code] = number
        return values[self.codes[:, column]]

    def numbers(self, columns: list[int]) -> np.ndarray:
        """`[rows, columns]`, in whichever notation the whole file agrees on."""
        words = {code: _GROUP_SPACE.sub("", word) for code, word in self._distinct(columns).items()}
        for code, word in words.items():
            if not is_number(word):
                raise self._fault(code, columns, "not a number")
        not_point = [code for code, word in words.items() if not _POINT.fullmatch(word)]
        not_comma = [code for code, word in words.items() if not _COMMA.fullmatch(word)]
        marked = [code for code, word in words.items() if "." in word or "," in word]
        comma = bool(not_point)
        if not_point and not_comma:
            raise self._fault(not_point[0], columns, "in another notation than the file's other numbers")
        if marked and not not_point and not not_comma:
            if all(word.endswith((".000", ",000")) for word in words.values()):
                comma = "," in words[marked[0]]
            elif self.delimiter != ",":
                raise self._fault(marked[0], columns, "ambiguous: the mark may set off thousands or decimals")
        values = np.zeros(len(self.words))
        for code, word in words.items():
            values[code] = float(word.replace(".", "").replace(",", ".") if comma else word.replace(",", ""))
            if values[code] < 0:
                raise self._fault(code, columns, "a negative count")
        return values[self.codes[:, columns]]

    def _distinct(self, columns: list[int]) -> dict[int, str]:
        used = np.zeros(len(self.words), bool)
        used[self.codes[:, columns]] = True
        return {code: self.words[code] for code in np.flatnonzero(used).tolist()}

    def _fault(self, code: int, columns: list[int], problem: str) -> FormatError:
        row, at = np.argwhere(self.codes[:, columns] == code)[0]
        line, column = self.lines[row], columns[at]
        name = f"column {column + 1}" + (f" ({self.header[column]})" if self.header[column] else "")
        if not self.words[code]:
            return FormatError(f"it is ragged or truncated: line {line} has no value in {name}. Write 0 for no tokens.")
        return FormatError(
            f"{self.words[code][:40]!r} in line {line}, {name}, is {problem}. Write plain numbers, zero or more."
        )


def _fit(row: list[str], width: int, line: int) -> list[str]:
    if row[0].lstrip().startswith("##") or _COMMENT.fullmatch(tidy(row[0])):
        return [""] * width
    if any(cell.strip() for cell in row[width:]):
        raise FormatError(f"it is ragged: line {line} has {len(row)} cells where {width} are expected. Mend that line.")
    return row[:width] + [""] * (width - len(row))
