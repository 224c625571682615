"""The caller's side of the native backend: it starts the keeper, and talks to it."""

import atexit
import os
import pickle
import signal
import socket
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tmax_gym.errors import SandboxError, UnsupportedTaskError
from tmax_gym.host import paths
from tmax_gym.host.ids import available_ids
from tmax_gym.host.launcher import in_namespaces, python_command
from tmax_gym.host.tools import find_tools, pasta_can_run
from tmax_gym.images.model import Image
from tmax_gym.images.store import ImageStore
from tmax_gym.sandbox.native.channel import Channel
from tmax_gym.sandbox.native.delegation import in_delegated_cgroup
from tmax_gym.sandbox.native.settings import Settings
from tmax_gym.sandbox.protocol import (
    Enforcement,
    LimitName,
    Private,
    Process,
    Result,
    SandboxSpec,
    Usage,
)
from tmax_gym.tasks.files import File
from tmax_gym.tasks.model import Task
from tmax_gym.tasks.users import is_root, second_id_sign


class NativeBackend:
    """Holds one keeper, which starts with the first sandbox."""

    name = "native"

    def __init__(self) -> None:
        self._store = ImageStore()
        self._keeper: _Keeper | None = None
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._forget_keeper)
        atexit.register(self.close)

    def prepare(self, task: Task) -> Image:
        single_id = available_ids().mode == "single"
        if single_id and (sign := second_id_sign(task)):
            raise _needs_second_id(task, sign)
        image = self._store.ensure(task.image, task.id)
        if single_id and not is_root(image.user):
            raise _needs_second_id(task, f"its image runs as {image.user}")
        return image

    def start(self, spec: SandboxSpec) -> "NativeSandbox":
        if spec.network and not pasta_can_run():
            raise SandboxError(
                "this task has a network, which needs read and write access to /dev/net/tun. "
                'Run `tmax-gym doctor` for the fix, or pass network="none".'
            )
        with self._lock:
            if not (self._keeper and self._keeper.is_running()):
                settings = Settings(
                    paths.scratch() / "sandboxes", self._store.records, find_tools()
                )
                self._keeper = _Keeper(settings)
            keeper = self._keeper
        return NativeSandbox(keeper, spec)

    def close(self) -> None:
        """End every sandbox, and wait until they are removed."""
        if keeper := self._keeper:
            self._keeper = None
            keeper.stop()

    def _forget_keeper(self) -> None:
        self._keeper, self._lock = None, threading.Lock()


def _needs_second_id(task: Task, sign: str) -> UnsupportedTaskError:
    return UnsupportedTaskError(
        f"{task.id} needs a second user id ({sign}), and this account has no subordinate ids. "
        "Run `tmax-gym doctor` for the fix."
    )


class _Keeper:
    def __init__(self, settings: Settings) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(True)  # Whatever socket.setdefaulttimeout() says.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._control.send(pickle.dumps(settings))
        keeper = python_command("tmax_gym.sandbox.native.keeper", str(theirs.fileno()))
        with theirs:
            self._process = subprocess.Popen(
                in_delegated_cgroup(in_namespaces(keeper, stop=signal.SIGTERM)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=self._errors,
                pass_fds=[theirs.fileno()],
                cwd="/",
                start_new_session=True,  # Ctrl-C is for the caller to act on.
            )

    def is_running(self) -> bool:
        try:  # The keeper never writes here, so there is only something to read once it is gone.
            self._control.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return True
        except OSError:
            pass
        self.stop()
        return False

    def connect(self) -> Channel:
        """A channel for one sandbox, which lives until the channel is closed."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):  # A dead keeper shows at the channel's first use.
            socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
        return Channel(ours)

    def last_words(self) -> str:
        text = os.pread(self._errors.fileno(), 4000, 0).decode(errors="replace").strip()
        return f": {text}. Run `tmax-gym doctor` for the fix." if text else ""

    def stop(self) -> None:
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._process.wait()

    def __del__(self) -> None:
        self._control.close()
        self._errors.close()


class NativeSandbox:
    """See `Sandbox`. Each call is answered by this sandbox's own thread in the keeper."""

    def __init__(self, keeper: _Keeper, spec: SandboxSpec) -> None:
        self._keeper = keeper
        self._channel = keeper.connect()
        self._descriptors: list[int] = []
        self._finalizer = weakref.finalize(self, _release, self._channel, self._descriptors)
        try:
            self.enforced: Mapping[LimitName, Enforcement] = self._call("start", spec)
            self._descriptors.append(self._channel.receive_descriptor())
        except (EOFError, OSError) as error:
            self.close()
            raise SandboxError(f"the sandbox's terminal did not arrive: {error!r}") from error
        except BaseException:
            self.close()
            raise
        self.terminal = self._descriptors[0]
        os.set_blocking(self.terminal, False)

    def run(self, process: Process, timeout: float, private: Private | None = None) -> Result:
        result: Result = self._call("run", process, timeout, private)
        return result

    def put(self, folder: str, files: Sequence[File]) -> None:
        self._call("put", folder, files)

    def usage(self, exact: bool = False) -> Usage:
        usage: Usage = self._call("usage", exact)
        return usage

    def close(self) -> None:
        self._finalizer()

    def _call(self, method: str, *arguments: object) -> Any:
        if not self._finalizer.alive:
            raise SandboxError("the sandbox is closed")
        try:
            self._channel.send((method, arguments))
            reply = self._channel.receive()
        except (EOFError, OSError):
            words = self._keeper.last_words()
            raise SandboxError(f"the process that keeps our sandboxes ended{words}") from None
        except BaseException:
            self.close()  # The reply that is still due would be taken for the next call's.
            raise
        if isinstance(reply, Exception):
            raise reply
        return reply


def _release(channel: Channel, descriptors: list[int]) -> None:
    channel.close()
    for descriptor in descriptors:
        os.close(descriptor)
