"""The native backend's keeper. It is PID 1 of its own namespaces."""

import os
import pickle
import resource
import signal
import socket
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from tmax_gym.sandbox.keeper.channel import Channel, receive_descriptor
from tmax_gym.sandbox.keeper.serving import Server
from tmax_gym.sandbox.native.container import NativeContainer
from tmax_gym.sandbox.native.site import open_site

_OOM_SCORE = Path("/proc/self/oom_score_adj")


def main(control_descriptor: str) -> None:
    control = socket.socket(fileno=int(control_descriptor))
    control.set_inheritable(False)
    control.setblocking(True)
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RDWR))
    os.umask(0o022)
    # Ray gives its workers 1000, so the kernel would kill PID 1 before the agent's own processes.
    with suppress(OSError):
        _OOM_SCORE.write_text(str(min(0, int(_OOM_SCORE.read_text()))))
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    with (
        open_site(pickle.loads(control.recv(65536))) as site,
        closing(Server[Channel](partial(NativeContainer, site))) as server,
        suppress(EOFError),
    ):
        while True:
            server.serve(Channel(socket.socket(fileno=receive_descriptor(control))))
