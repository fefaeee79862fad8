"""The flags of `eplb scheduler`, and its `--options` file, as keywords of `start_scheduler`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eplb.core import FormatError, InvalidArgumentError
from eplb.formats import is_json, parse_json, parse_yaml, read_content, reading
from eplb.scheduler._options import check_size
from eplb.wire import resolve_key

_MAX_BYTES = 1 << 20


def read_options(path: str | Path) -> dict[str, Any]:
    """The keywords in a YAML or JSON file. `host`, `port` and `auth_key` are among them only if the file has them."""
    with reading(path) as file:
        text = read_content(file, _MAX_BYTES)
        document = isinstance(text, str) and (parse_json if is_json(text) else parse_yaml)(text)
        if not isinstance(document, dict):
            raise FormatError("it holds no options. Write one `name: value` a line, such as `max_moves: 64`.")
        check_size("an option's name", list(document))
        flags: dict[str, Any] = {}
        for spelling, value in document.items():
            name = str(spelling).removeprefix("--").replace("-", "_").lower()
            if name in flags:
                raise FormatError(f"it gives {name:.60} twice. Keep one.")
            check_size(name, value)
            flags[name] = value
        return merge_flags({}, flags)


def merge_flags(keywords: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """`keywords` with `flags` on top, and with keys in place of the names of their files."""
    given = {name: value for name, value in flags.items() if value is not None}
    if (file := given.pop("auth_key_file", None)) is not None and "auth_key" not in given:
        given["auth_key"] = _key_in("auth_key_file", file)
    if port := re.fullmatch(r"\s*(\d{1,5})(\.0)?\s*", str(given.get("port"))):
        given["port"] = int(port[1])  # templates quote numbers, or write them with a point
    entries = given.pop("job_key", [])
    merged = {**keywords, **given}
    if not isinstance(merged.get("job_keys", {}), Mapping):
        raise InvalidArgumentError("job_keys takes `job: key` pairs. To name files, use job_key: [JOB=FILE].")
    for entry in entries if isinstance(entries, list | tuple) else [entries]:
        job, _, file = entry.partition("=") if isinstance(entry, str) else ("", "", "")
        if not file:
            raise InvalidArgumentError("--job-key takes JOB=FILE, such as decode=decode.key.")
        merged["job_keys"] = {**merged.get("job_keys", {}), job: _key_in("job_key", file)}
    return merged


def _key_in(name: str, file: object) -> bytes:
    if not isinstance(file, str | os.PathLike) or "\0" in str(file):
        raise InvalidArgumentError(f"{name} is {file!r:.60}; expected the name of a file.")
    return resolve_key(key_file=Path(file))
