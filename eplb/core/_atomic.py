"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from eplb.core._errors import FormatError


def check_writable(path: str | Path) -> None:
    """Fail now rather than after the long work whose result `path` is to hold."""
    target = Path(path)
    if target.is_dir():
        raise FormatError(f"cannot write {path}: it is a folder. Name a file.")
    if not target.exists() and not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise FormatError(f"cannot write {path}: the folder {target.parent} is missing or read-only.")


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends without an error."""
    check_writable(path)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
    try:
        if Path(path).exists() and not Path(path).is_file():
            # A pipe or /dev/null must be written to, never replaced.
            with open(path, "wb") as file:
                yield file
            return
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise FormatError(f"cannot write {path}: {error.strerror or error}.") from error
    finally:
        if draft.exists():
            draft.unlink()
