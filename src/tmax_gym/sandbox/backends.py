"""The backend for this machine. It exists once per process, and starts nothing until it is used."""

import sys
import threading

from tmax_gym.errors import SandboxError
from tmax_gym.sandbox.protocol import Backend

_native: list[Backend] = []
_lock = threading.Lock()


def get_backend() -> Backend:
    if sys.platform != "linux":
        raise SandboxError("the native backend needs Linux, and it is the only backend so far")
    from tmax_gym.sandbox.native.backend import NativeBackend

    if not _native:
        with _lock:
            if not _native:
                _native.append(NativeBackend())
    return _native[0]
