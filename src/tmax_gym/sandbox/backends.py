"""The backends. Each exists once per process, and starts nothing until it is used."""

import sys
import threading
from contextlib import suppress
from typing import Literal

from tmax_gym.errors import SandboxError, UnsupportedTaskError
from tmax_gym.sandbox.protocol import Backend
from tmax_gym.tasks.model import Task

BackendName = Literal["auto", "native", "docker"]

_made: dict[Literal["native", "docker"], Backend] = {}
_lock = threading.Lock()


def get_backend(name: Literal["native", "docker"] = "native") -> Backend:
    if name not in _made:
        with _lock:
            if name not in _made:
                _made[name] = _make(name)
    return _made[name]


def choose_backend(name: BackendName, task: Task | None = None) -> Backend:
    """ "auto" is native where that can run the task faithfully, and else Docker."""
    if name != "auto":
        (backend := get_backend(name)).check(task)
        return backend
    try:
        return choose_backend("native", task)
    except (SandboxError, UnsupportedTaskError) as native:
        try:
            return choose_backend("docker", task)
        except SandboxError as docker:
            raise type(native)(f"{native}\nDocker cannot stand in: {docker}") from None


def stored_images() -> set[str]:
    """The keys of those that the native backend has, and any other that this process has used."""
    keys: set[str] = set()
    with suppress(SandboxError):
        get_backend("native")
    for backend in list(_made.values()):
        with suppress(SandboxError):
            keys |= {image.key for image in backend.images.stored()}
    return keys


def close_backends() -> None:
    for backend in list(_made.values()):
        backend.close()


def _allow_many_files() -> None:
    """An env takes four descriptors, and the usual soft limit is 1,024."""
    if sys.platform == "linux":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def _make(name: str) -> Backend:
    _allow_many_files()
    if name == "docker":
        from tmax_gym.sandbox.docker.backend import DockerBackend

        return DockerBackend()
    if sys.platform != "linux":
        raise SandboxError("the native backend needs Linux")
    from tmax_gym.sandbox.native.backend import NativeBackend

    return NativeBackend()
