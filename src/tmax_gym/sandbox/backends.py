"""Chooses the backend. Each exists once per process, and starts nothing until it is used."""

import sys
import threading
from typing import Literal

from tmax_gym.errors import SandboxError
from tmax_gym.sandbox.protocol import Backend

BackendName = Literal["auto", "native", "docker"]

_native: list[Backend] = []
_lock = threading.Lock()


def get_backend(name: BackendName = "auto") -> Backend:
    if name == "docker":
        raise SandboxError('the Docker backend is not supported yet: use backend="native"')
    if sys.platform != "linux":
        raise SandboxError("the native backend needs Linux, and it is the only backend so far")
    from tmax_gym.sandbox.native.backend import NativeBackend

    if not _native:
        with _lock:
            if not _native:
                _native.append(NativeBackend())
    return _native[0]
