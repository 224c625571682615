"""Runs a process beside a sandbox's main one: in its namespaces, on a copy of its mounts."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from tmax_gym.host import linux
from tmax_gym.sandbox.native import oci, processes
from tmax_gym.sandbox.native.children import Child
from tmax_gym.sandbox.native.crun import CrunError
from tmax_gym.sandbox.native.limiter import Limiter
from tmax_gym.sandbox.native.site import Site
from tmax_gym.sandbox.native.watch import Watch
from tmax_gym.sandbox.protocol import Result

_KEPT_BYTES = 1 << 16  # Of the output, at each end.


@dataclass(frozen=True)
class Joiner:
    site: Site
    watch: Watch
    limiter: Limiter
    root: Path  # Where the copy of the mounts is attached for crun to find.

    def run(self, process: oci.Config, private: Mapping[str, Path], timeout: float) -> Result:
        with ExitStack() as cleanup:
            reader, writer = os.pipe()
            cleanup.callback(os.close, reader)
            try:
                child = self.watch.joined = self._start(process, private, writer)
            except OSError as error:
                if isinstance(error, CrunError) or not self.watch.is_alive():
                    return Result(None, f"{process['args'][0]} could not start: {error}".encode())
                raise
            finally:
                os.close(writer)
            cleanup.callback(self._end, child)
            self.limiter.started(child.pid)
            output = _BothEnds(reader)
            timed_out = not self._follow(child, output, time.monotonic() + timeout)
            output.read()
        code = child.exit_code or 0
        exit_code = None if timed_out else code if code >= 0 else 128 - code
        return Result(exit_code, output.data(), timed_out)

    def _start(self, process: oci.Config, private: Mapping[str, Path], output: int) -> Child:
        main = self.watch.main.pid

        def copy_mounts() -> int:
            linux.unshare(linux.CLONE_FS)
            linux.join_namespace(main, "mnt")  # From here on, this thread must import nothing.
            return linux.copy_mounts("/")

        with ExitStack() as cleanup:
            copy = linux.in_passing_thread(copy_mounts)
            cleanup.callback(os.close, copy)
            self.root.mkdir(exist_ok=True)
            linux.attach_mounts(copy, self.root)
            cleanup.callback(linux.unmount, self.root)
            config = oci.joining_config(process, self.root, main, private, self.site.rootless)
            return self.site.crun.start(config, self.limiter.join_files, output)

    def _follow(self, child: Child, output: "_BothEnds", deadline: float) -> bool:
        """Whether the process ended in time. What it left running may keep the pipe open."""
        with ExitStack() as cleanup, suppress(ProcessLookupError):
            watched = [ended := linux.pidfd_open(child.pid), output.pipe]
            cleanup.callback(os.close, ended)
            while ended not in (ready := self.watch.wait(watched, deadline)):
                if self.watch.channel in ready:
                    raise EOFError  # A caller waits for its reply, so this one has hung up.
                if time.monotonic() >= deadline:
                    return False
                if not output.read():
                    watched.remove(output.pipe)
        return True

    def _end(self, child: Child) -> None:
        processes.kill_all(self._started_processes)
        child.kill()
        self.watch.joined = None

    def _started_processes(self) -> Sequence[int]:
        """They cannot leave their mount namespace, so it tells them from the agent's."""
        agents = processes.mount_namespace(self.watch.main.pid)
        everyone = processes.family(self.watch.roots())
        return [pid for pid in everyone if processes.mount_namespace(pid) not in (agents, None)]


class _BothEnds:
    """The start and the end of what comes through a pipe."""

    def __init__(self, pipe: int) -> None:
        self.pipe = pipe
        self._kept, self._dropped = bytearray(), 0
        os.set_blocking(pipe, False)

    def read(self) -> bool:
        """False at the end of the pipe."""
        try:
            data = os.read(self.pipe, 1 << 20)
        except BlockingIOError:
            return True
        self._kept += data
        self._dropped += max(0, len(self._kept) - 2 * _KEPT_BYTES)
        del self._kept[_KEPT_BYTES:-_KEPT_BYTES]
        return bool(data)

    def data(self) -> bytes:
        note = b"\n[... %d bytes left out ...]\n" % self._dropped if self._dropped else b""
        return bytes(self._kept[:_KEPT_BYTES] + note + self._kept[_KEPT_BYTES:])
