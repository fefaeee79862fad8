"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from eplb.core._errors import FormatError


def check_writable(path: str | Path) -> None:
    """Fail now rather than after the long work whose result `path` is to hold."""
    target = Path(path)
    try:
        is_folder = stat.S_ISDIR(target.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        if not (os.path.isdir(target.parent) and os.access(target.parent, os.W_OK)):
            raise FormatError(f"cannot write {path}: the folder {target.parent} is missing or read-only.") from None
        return
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise FormatError(f"cannot write {str(path)[:300]}: {cause}. Choose another name.") from error
    if is_folder:
        raise FormatError(f"cannot write {path}: it is a folder. Name a file.")


@contextmanager
def atomic_write(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` when the block ends without an error."""
    check_writable(path)
    target = Path(path).resolve()
    # Cut short, since the target's own name may already be as long as a name can be.
    draft = target.with_name(f".{target.name[:32]}.{secrets.token_hex(4)}.tmp")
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
        if os.path.exists(draft):
            draft.unlink()
