"""Writing files so that a crash leaves either the old one or the whole new one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import filelock

from fl_shared.errors import StorageError

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that only its owner can read, and put it in place durably."""
    handle, name = tempfile.mkstemp(PARTIAL, dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            yield file
            file.flush()
            os.fsync(handle)
        Path(name).replace(path)
        sync_folder(path.parent)
    finally:
        Path(name).unlink(missing_ok=True)


def write_private(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def sync_folder(folder: Path) -> None:
    if hasattr(os, "O_DIRECTORY"):  # Windows cannot open a folder, and journals renames itself
        handle = os.open(folder, os.O_DIRECTORY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def claim_folder(folder: Path, owner: str) -> filelock.BaseFileLock:
    """Make a state folder and lock it, until the lock is released or the process ends."""
    lock = filelock.FileLock(folder / "lock", thread_local=False)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(timeout=1)
        tempfile.TemporaryFile(dir=folder).close()
    except filelock.Timeout:
        raise StorageError(
            f"another {owner} is using {folder}; stop it, or choose another state folder"
        ) from None
    except OSError as error:
        raise StorageError(
            f"cannot write to the state folder {folder}: {error.strerror};"
            " give this user write access, or choose another folder"
        ) from None
    return lock
