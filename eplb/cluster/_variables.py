"""Filling in `$NAME` and `${NAME}`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from eplb.core import FormatError

_REFERENCE = re.compile(r"\$(?:(?P<dollar>\$)|(?P<bare>[A-Za-z_]\w*)|\{(?P<braced>[^{}]*)\})", re.ASCII)
_LONGEST_VALUE = 1 << 17  # Linux takes no longer argument or variable
_DEEPEST = 32


@dataclass(frozen=True)
class Unknown:
    name: str
    path: str
    emptied: bool  # replaced by nothing, as a shell would; otherwise left standing, and the node cannot start


class Scope:
    """Names in layers, the first one winning, with the launcher's own environment last.

    A value that names itself means the next layer's, as in `PATH: /opt/bin:$PATH`.
    """

    def __init__(self, *layers: Mapping[str, str], paths: Mapping[str, str]) -> None:
        self._layers, self._paths = layers, paths
        self._values: dict[tuple[int, str], str] = {}
        self._open: list[tuple[int, str]] = []
        self.unknown: list[Unknown] = []

    def value(self, name: str) -> str | None:
        for depth, layer in enumerate(self._layers):
            key = (depth, name)
            if name not in layer or key in self._open:
                continue
            if key not in self._values:
                self._open.append(key)
                self._values[key] = self.expand(layer[name], self._paths.get(name, name))
                self._open.pop()
            return self._values[key]
        return os.environ.get(name)

    def expand(self, text: str, path: str) -> str:
        def fill(reference: re.Match[str]) -> str:
            if reference["dollar"]:
                return "$"
            name = reference["bare"] or reference["braced"]
            if (value := self.value(name)) is not None:
                return value
            if self._open and self._open[-1][1] == name:
                return ""
            emptied = bool(self._open and reference["bare"])
            self.unknown.append(Unknown(name, path, emptied))
            return "" if emptied else reference[0]

        if len(self._open) > _DEEPEST or len(filled := _REFERENCE.sub(fill, text)) > _LONGEST_VALUE:
            raise FormatError(f"{path}: its variables nest too deeply or give more than {_LONGEST_VALUE} characters.")
        return filled
