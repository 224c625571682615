"""Files that were worked out from an image. They go with it, and are only there to save time."""

import hashlib
import math
import os
import secrets
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from tmax_gym.host import paths

MOST_BYTES = 1 << 30  # Of all images together.
_since_trim = math.inf  # Bytes that this process has written since it last listed them all.


def read(image_key: str, name: str) -> bytes | None:
    with suppress(OSError):
        stored = (path := _folder(image_key) / name).read_bytes()
        if stored[:4] == _checksum(data := stored[4:]):
            os.utime(path)
            return data
    return None


def write(image_key: str, name: str, data: bytes) -> None:
    """Those that have gone unread for longest make room. On a full disk nothing is written."""
    global _since_trim
    folder = _folder(image_key)
    draft = folder / secrets.token_hex(6)
    with suppress(OSError):
        folder.parent.mkdir(0o700, exist_ok=True)
        folder.mkdir(exist_ok=True)
        try:
            draft.write_bytes(_checksum(data) + data)
            draft.replace(folder / name)
        finally:
            draft.unlink(missing_ok=True)
        if (_since_trim := _since_trim + len(data)) > MOST_BYTES / 100:
            _since_trim = 0
            _trim(folder.parent)


def forget(image_key: str) -> None:
    shutil.rmtree(_folder(image_key), ignore_errors=True)


def _trim(top: Path) -> None:
    room = MOST_BYTES
    statuses = {path: path.stat() for path in top.glob("*/*")}
    for path in sorted(statuses, key=lambda path: -statuses[path].st_mtime_ns):
        if (room := room - statuses[path].st_size) < 0:
            path.unlink(missing_ok=True)
            with suppress(OSError):
                path.parent.rmdir()


def _folder(image_key: str) -> Path:
    return paths.home_path() / "derived-1" / hashlib.sha256(image_key.encode()).hexdigest()[:32]


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)
