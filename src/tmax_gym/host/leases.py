"""Work folders that are locked while their owner lives, so that others can sweep up after it."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, how: int) -> Iterator[None]:
    """Hold a flock on an existing file or folder. With LOCK_NB it may raise BlockingIOError."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def lease(parent: Path) -> Iterator[Path]:
    """A new folder in `parent`. The holder removes it; if it cannot, `abandoned` finds it."""
    parent.mkdir(exist_ok=True)
    folder = parent / secrets.token_hex(6)
    with ExitStack() as stack:
        with locked(parent, fcntl.LOCK_SH):  # No sweep may see it before it is locked.
            folder.mkdir()
            stack.enter_context(locked(folder, fcntl.LOCK_EX))
        yield folder


def abandoned(parent: Path) -> Iterator[Path]:
    """Each folder in `parent` whose holder is gone, locked while the caller cleans it."""
    with locked(parent, fcntl.LOCK_EX):
        folders = list(parent.iterdir())
    for folder in folders:
        with ExitStack() as stack, suppress(BlockingIOError, FileNotFoundError):
            stack.enter_context(locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB))
            yield folder
