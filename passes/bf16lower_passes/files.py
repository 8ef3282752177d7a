"""Write a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        Path(path).write_bytes(data)  # A device or a pipe must not be replaced.
        return
    destination = Path(os.path.realpath(path))
    if destination.exists():
        os.close(os.open(path, os.O_WRONLY))  # Renaming over it would ignore that it is read-only.
    draft = destination.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(data)
        if destination.exists():
            shutil.copymode(destination, draft)
        draft.replace(destination)
    except OSError as error:
        with contextlib.suppress(OSError):  # As when its folder is a file.
            draft.unlink()
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
