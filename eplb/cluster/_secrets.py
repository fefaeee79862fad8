"""Keeping keys, tokens and passwords out of what is printed."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

MASK = "***"
# A whole word of the name, so that TOKENIZERS_PARALLELISM and --max-num-batched-tokens stay readable.
_NAME = re.compile(r"(^|[^a-z])((api|access|auth)?(key|token)|secrets?|pass(word|wd|phrase)?|credentials?|sk)$|"
                   r"secret|password|authorization|api.?key", re.IGNORECASE)  # fmt: skip
_HARMLESS = re.compile(r"[^a-z](file|path|dir)$", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(?<=://)[^/\s:@]*:(?P<secret>[^/\s]+)(?=@)")
_JSON_PAIR = re.compile(r'"(?P<name>[\w.-]+)"\s*:\s*"(?P<secret>(?:[^"\\]|\\.)+)"')
# A shorter value is masked only where it is given, since elsewhere it would match ordinary text.
_SHORTEST = 6


@lru_cache(maxsize=4096)  # every node has the same names
def _is_secret(name: str) -> bool:
    return bool(_NAME.search(name)) and not _HARMLESS.search(name)


class Secrets:
    """Learns the secret values of environments and commands, and masks them wherever they turn up."""

    def __init__(self) -> None:
        self._values: dict[int, set[str]] = {}  # by length

    def learn(self, env: Mapping[str, str], argv: Sequence[str] = ()) -> None:
        found = [value for name, value in env.items() if _is_secret(name)]
        found += [value for _, value in _secret_arguments(argv)]
        for text in (*env.values(), *argv):
            found += [match["secret"] for match in _embedded(text)]
        # Output is masked line by line, and a key may have several.
        for line in (line for value in found for line in value.splitlines() if len(line) >= _SHORTEST):
            self._values.setdefault(len(line), set()).add(line)

    def hide(self, text: str) -> str:
        for length in sorted(self._values, reverse=True):
            values = self._values[length]
            if len(values) > len(text):  # a key for each of thousands of nodes
                values = values.intersection(text[start : start + length] for start in range(len(text) - length + 1))
            for value in sorted(values):
                text = text.replace(value, MASK)
        return text

    def hide_env(self, env: Mapping[str, str]) -> dict[str, str]:
        return {name: MASK if value and _is_secret(name) else self._hide_word(value) for name, value in env.items()}

    def hide_argv(self, argv: Sequence[str]) -> list[str]:
        words = list(argv)
        for index, value in _secret_arguments(argv):
            words[index] = words[index].removesuffix(value) + MASK
        return [self._hide_word(word) for word in words]

    def _hide_word(self, text: str) -> str:
        for match in _embedded(text):
            start, end = match.start("secret") - match.start(), match.end("secret") - match.start()
            text = text.replace(match[0], match[0][:start] + MASK + match[0][end:])
        return self.hide(text)


def _embedded(text: str) -> list[re.Match[str]]:
    if ":" not in text:
        return []
    return [*_URL_PASSWORD.finditer(text), *(pair for pair in _JSON_PAIR.finditer(text) if _is_secret(pair["name"]))]


def _secret_arguments(argv: Sequence[str]) -> list[tuple[int, str]]:
    """Places and values of `--api-key A B`, `--api-key=A` and `TOKEN=A`."""
    found, after_flag = [], False
    for index, (previous, word) in enumerate(pairwise(["", *argv])):
        if previous.startswith("-"):
            after_flag = "=" not in previous and _is_secret(previous)
        name, equals, value = word.partition("=")
        if after_flag and not word.startswith("--"):
            found.append((index, word))
        elif equals and value and re.fullmatch(r"[\w-]+", name) and _is_secret(name):
            found.append((index, value))
    return found
