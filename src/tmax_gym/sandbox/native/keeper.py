"""The helper process that holds one caller's sandboxes. It is PID 1 of its own namespaces."""

import os
import pickle
import resource
import signal
import socket
import threading
from contextlib import ExitStack, suppress

from tmax_gym.errors import SandboxError, TmaxGymError
from tmax_gym.sandbox.native.channel import Channel, receive_descriptor
from tmax_gym.sandbox.native.container import Container
from tmax_gym.sandbox.native.site import Site, open_site


def main(control_descriptor: str) -> None:
    control = socket.socket(fileno=int(control_descriptor))
    control.set_inheritable(False)
    control.setblocking(True)
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RDWR))
    os.umask(0o022)
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files, open_files))
    with open_site(pickle.loads(control.recv(65536))) as site:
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
                except EOFError:
                    raise
                except Exception as error:
                    reply = SandboxError(f"the sandbox failed to {method}: {error}")
                channel.send(reply)
                if method == "start" and not isinstance(reply, Exception):
                    channel.send_descriptor(container.terminal)
    finally:
        channel.close()
        del serving[channel]
