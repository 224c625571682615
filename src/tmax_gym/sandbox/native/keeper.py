"""The helper process that holds one caller's sandboxes. It is PID 1 of its own namespaces."""

import os
import pickle
import resource
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tmax_gym.errors import SandboxError, TmaxGymError
from tmax_gym.host import leases, linux
from tmax_gym.sandbox.native import cgroups
from tmax_gym.sandbox.native.channel import Channel, receive_descriptor
from tmax_gym.sandbox.native.children import Children
from tmax_gym.sandbox.native.container import Container, Site
from tmax_gym.sandbox.native.crun import Crun
from tmax_gym.sandbox.native.settings import Settings

_CGROUP_NOTE = "cgroups.json"


def main(control_descriptor: str) -> None:
    control = socket.socket(fileno=int(control_descriptor))
    control.set_inheritable(False)
    control.setblocking(True)
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RDWR))
    os.umask(0o022)
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    with _site(pickle.loads(control.recv(65536))) as site:
        serving: dict[Channel, threading.Thread] = {}
        with suppress(EOFError):
            while True:
                channel = Channel(socket.socket(fileno=receive_descriptor(control)))
                thread = threading.Thread(target=_serve, args=(site, channel, serving), daemon=True)
                serving[channel] = thread
                thread.start()
        remaining = serving.copy()
        for channel in remaining:
            channel.hang_up()
        for thread in remaining.values():
            thread.join()


@contextmanager
def _site(settings: Settings) -> Iterator[Site]:
    children = Children()
    with leases.lease(settings.sandboxes) as folder:
        sweep = threading.Thread(target=_sweep, args=(settings.sandboxes, children), daemon=True)
        sweep.start()
        in_memory = folder / "ram"
        try:
            in_memory.mkdir()
            linux.mount("tmpfs", in_memory, "tmpfs", options="mode=700")
            parent = cgroups.create_parent(f"tmax-gym-{folder.name}", folder / _CGROUP_NOTE)
            crun = Crun(settings.tools, in_memory, children)
            yield Site(settings, folder, parent, children, crun)
        finally:
            with suppress(OSError):
                linux.unmount(in_memory)
            _remove(folder, children)
            sweep.join()


def _sweep(sandboxes: Path, children: Children) -> None:
    for folder in leases.abandoned(sandboxes):
        _remove(folder, children)


def _remove(folder: Path, children: Children) -> None:
    if cgroups.remove_noted(folder / _CGROUP_NOTE):  # Else keep the note for the next sweep.
        children.remove_tree(folder)


def _serve(site: Site, channel: Channel, serving: dict[Channel, threading.Thread]) -> None:
    """Answer one sandbox's calls until its channel closes, then remove it."""
    try:
        with ExitStack() as cleanup, suppress(EOFError, ConnectionError):
            container = Container(site, channel.fileno(), cleanup)
            while True:
                container.idle()
                method, arguments = channel.receive()
                try:
                    reply = getattr(container, method)(*arguments)
                except TmaxGymError as error:
                    reply = error
                except OSError as error:
                    reply = SandboxError(f"the sandbox failed to {method}: {error}")
                channel.send(reply)
                if method == "start" and not isinstance(reply, Exception):
                    channel.send_descriptor(container.terminal)
    finally:
        channel.close()
        del serving[channel]
