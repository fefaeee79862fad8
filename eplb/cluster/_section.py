"""Reading YAML so that values keep their spelling and every error names its key."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import yaml

from eplb.core import FormatError
from eplb.formats import parse_yaml, read_content

_LARGEST_FILE = 4 << 20
_MOST_UNKNOWN_KEYS = 20


class _TextLoader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """YAML 1.1 turns `010` into 8, `1.10` into 1.1 and `off` into false, which would change a variable's value."""

    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self._flattened: set[yaml.MappingNode] = set()

    def construct_spelled(self, node: yaml.ScalarNode) -> Any:
        if node.value.lower() in ("true", "false"):
            return node.value.lower() == "true"
        for kind in (int, float):
            try:
                if str(kind(node.value)) == node.value:
                    return kind(node.value)
            except ValueError:
                continue
        return node.value

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Once only: afterwards the node also holds the merged keys, which its own may repeat.
        if node in self._flattened:
            return
        self._flattened.add(node)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
                seen.add(key.value)
        super().flatten_mapping(node)


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _TextLoader.construct_spelled)


def read_text(path: Path) -> str:
    text = read_content(path, _LARGEST_FILE)
    if not isinstance(text, str):
        raise FormatError("it is a binary file, not YAML.")
    # Commands are pasted from web pages, and a no-break space would glue their words together.
    return text.replace("\N{NO-BREAK SPACE}", " ")


class Section:
    """A value of the file with the path that leads to it."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value, self.path = value, path

    @classmethod
    def read(cls, path: Path) -> tuple["Section", list[str]]:
        """The file, and those of its top-level keys that define an anchor."""
        text = read_text(path)
        value = parse_yaml(text, _TextLoader)
        if not isinstance(value, dict):
            raise FormatError("it holds no keys. Write KEY: VALUE on each line.")
        return cls(value), re.findall(r"""^ *["']?([\w.-]+)["']? *:\s*&""", text, re.MULTILINE)

    def fail(self, cause: str) -> NoReturn:
        raise FormatError(f"{self.path}: {cause}")

    def __contains__(self, key: str) -> bool:
        return key in self._mapping()

    def __getitem__(self, key: str) -> "Section":
        """The value of a required key."""
        if self._mapping().get(key) is None:
            near = difflib.get_close_matches(key, [str(name) for name in self._mapping() if name != key], 1, 0.8)
            self.get(key).fail(
                f"this key is missing or empty. {f'Is {near[0]} meant to be it?' if near else 'Add it.'}"
            )
        return self.get(key)

    def get(self, key: str, default: Any = None) -> "Section":
        value = self._mapping().get(key)
        return Section(default if value is None else value, f"{self.path}.{key}" if self.path else key)

    def entries(self) -> dict[str, "Section"]:
        return {str(key): Section(value, self.get(str(key)).path) for key, value in self._mapping().items()}

    def items(self, nodes: int | None = None) -> list["Section"]:
        """The items of a list, which has one for each of `nodes` if that is given."""
        if not isinstance(self.value, list):
            self._expected("a list")
        if nodes is not None and len(self.value) != nodes:
            self.fail(f"it has {len(self.value)} entries, but num_nodes is {nodes}. Give one for each node.")
        return [Section(item, f"{self.path}[{index}]") for index, item in enumerate(self.value)]

    def text(self) -> str:
        """A scalar as a process would get it: booleans in lower case, null as nothing."""
        if isinstance(self.value, bool):
            return str(self.value).lower()
        if not isinstance(self.value, str | int | float | None) or "\0" in str(self.value):
            self._expected("one value; put JSON in quotes")
        if "\N{REPLACEMENT CHARACTER}" in str(self.value):
            self.fail("it has a character in another encoding. Save the file as UTF-8.")
        return "" if self.value is None else str(self.value)

    def integer(self, least: int = 1, most: int = 1 << 16) -> int:
        text = str(self.value).strip() if isinstance(self.value, int | str) else ""
        if not (text.removeprefix("-").isdecimal() and len(text) < 12 and least <= int(text) <= most):
            self._expected(f"a whole number from {least} to {most}")
        return int(text)

    def port(self) -> int:
        return self.integer(1, 65535)

    def number(self) -> float:
        try:
            if abs(value := float(self.text())) < float("inf"):
                return value
        except ValueError:
            pass
        self._expected("a number")

    def boolean(self) -> bool:
        return self.choice("true", "yes", "on", "false", "no", "off") in ("true", "yes", "on")

    def choice(self, *choices: str) -> str:
        if self.text().lower() not in choices:
            self._expected(f"one of {', '.join(choices)}")
        return self.text().lower()

    def unknown_keys(self, known: Iterable[str]) -> list[str]:
        """A message for each key that nothing reads."""
        known, messages = dict.fromkeys(known), []
        unknown = [str(key) for key in self._mapping() if str(key) not in known]
        for key in unknown[:_MOST_UNKNOWN_KEYS]:
            near = difflib.get_close_matches(key[:80], known, 1)
            messages.append(f"{self.get(key).path}: unknown key.{f' Is it meant to be {near[0]}?' if near else ''}")
        if more := len(unknown[_MOST_UNKNOWN_KEYS:]):
            messages.append(f"{self.path or 'the file'}: {more} more unknown keys.")
        return messages

    def _mapping(self) -> dict[Any, Any]:
        if not isinstance(self.value, dict | None):
            self._expected("a mapping")
        return self.value or {}

    def _expected(self, what: str) -> NoReturn:
        kinds = {dict: "a mapping", list: "a list", type(None): "nothing"}
        # Long text and NAME=VALUE are not repeated, since they may hold a secret.
        plain = isinstance(self.value, int | float | str) and len(str(self.value)) < 16 and "=" not in str(self.value)
        self.fail(f"expected {what}; found {kinds.get(type(self.value), repr(self.value) if plain else 'text')}.")
