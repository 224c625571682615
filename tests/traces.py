"""Leaves one thing of each kind that a sandbox must not see of others, or looks for them.

The tests import it on the host, and run it in sandboxes: python3 traces.py leave|find FOLDER PORT
"""

import ctypes
import os
import platform
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

KINDS = {
    *("file", "shm_file", "variable", "process", "descriptor", "tcp", "udp", "abstract_socket"),
    *("path_socket", "sysv_memory", "sysv_semaphore", "sysv_queue", "posix_queue"),
}
ADD_KEY, REQUEST_KEY, KEYCTL = (
    (248, 249, 250) if platform.machine() == "x86_64" else (217, 218, 219)
)
libc = ctypes.CDLL(None)


class Traces:
    def __init__(self, folder, port):
        self.name = f"tmax-trace-{port}"
        self.files = {"file": Path(folder, self.name), "shm_file": Path("/dev/shm", self.name)}
        self.sockets = {
            "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", port)),
            "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", port)),
            "abstract_socket": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{self.name}"),
            "path_socket": (socket.AF_UNIX, socket.SOCK_STREAM, f"{folder}/socket"),
        }
        key = 0x7A000000 + port
        self.sysv = {
            "sysv_memory": (lambda flags: libc.shmget(key, 1, flags), libc.shmctl),
            "sysv_semaphore": (lambda flags: libc.semget(key, 1, flags), libc.semctl),
            "sysv_queue": (lambda flags: libc.msgget(key, flags), libc.msgctl),
        }
        self.queue, self.queues = f"/{self.name}".encode(), ctypes.CDLL("librt.so.1")

    def leave(self, cleanup):
        for file in self.files.values():
            file.touch(exist_ok=False)
            cleanup.callback(file.unlink)
        os.set_inheritable(held := os.open(self.files["file"], os.O_RDONLY), True)
        cleanup.callback(os.close, held)
        os.environ["TRACE"] = self.name
        cleanup.callback(os.environ.pop, "TRACE")
        cleanup.enter_context(
            subprocess.Popen([self.name], executable="cat", stdin=subprocess.PIPE)
        )
        for family, kind, address in self.sockets.values():
            (server := cleanup.enter_context(socket.socket(family, kind))).bind(address)
            if kind == socket.SOCK_STREAM:
                server.listen()
        for get, control in self.sysv.values():
            number = get(0o3666)  # IPC_CREAT and IPC_EXCL.
            assert number >= 0
            cleanup.callback(control, number, 0, 0)
        os.close(self.queues.mq_open(self.queue, os.O_CREAT | os.O_EXCL, 0o666, None))
        cleanup.callback(self.queues.mq_unlink, self.queue)

    def leave_key(self):
        """In a new session keyring of this thread's. No sandbox can."""
        name, session = self.name.encode(), ctypes.c_long(-3)
        assert libc.syscall(KEYCTL, 1, None) > 0
        assert libc.syscall(ADD_KEY, b"user", name, b"x", ctypes.c_long(1), session) > 0
        assert self._has_key()

    def find(self):
        found = {kind for kind, (get, _) in self.sysv.items() if get(0) >= 0}
        found |= {"posix_queue"} if self.queues.mq_open(self.queue, os.O_RDONLY) >= 0 else set()
        found |= {"key"} if self._has_key() else set()
        for kind, (family, style, address) in self.sockets.items():
            with socket.socket(family, style) as client, suppress(OSError):
                client.connect(address)
                for _ in range(2):  # A datagram's refusal shows at the next one.
                    client.send(b"?")
                found.add(kind)
        for process in Path("/proc").glob("[0-9]*"):
            for kind, file in self.files.items():
                if any(os.path.lexists(f"{process}/{top}{file}") for top in ("root", "cwd/../..")):
                    found.add(kind)
            for kind, name in (("variable", "environ"), ("process", "cmdline")):
                with suppress(OSError):
                    found |= (
                        {kind} if self.name.encode() in (process / name).read_bytes() else set()
                    )
            with suppress(OSError):
                for link in list((process / "fd").iterdir()):
                    with suppress(OSError):
                        found |= {"descriptor"} if self.name in str(link.readlink()) else set()
        return found

    def _has_key(self):
        return libc.syscall(REQUEST_KEY, b"user", self.name.encode(), None, ctypes.c_long(0)) > 0


def command(action, folder="/tmp", port=4567):
    """For a sandbox's shell. `leave` returns once all is there, and it stays."""
    return f"python3 -S - {action} {folder} {port} <<'END'\n{Path(__file__).read_text()}END\n"


if __name__ == "__main__":
    traces = Traces(sys.argv[2], int(sys.argv[3]))
    if sys.argv[1] == "find":
        print(*sorted(traces.find()), end="")
    else:
        traces.leave(kept := ExitStack())
        if os.fork():
            os._exit(0)
        signal.pause()
