"""One sandbox, inside the keeper. It has a thread to itself, with mounts of its own."""

import itertools
import os
import select
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.host import linux
from tmax_gym.host.ids import available_ids
from tmax_gym.sandbox.native import cgroups, oci, processes, rootfs
from tmax_gym.sandbox.native.accounts import Accounts
from tmax_gym.sandbox.native.children import Child, Children
from tmax_gym.sandbox.native.crun import Crun, CrunError
from tmax_gym.sandbox.native.limiter import SPARE_PROCESSES, Limiter, SampledLimiter
from tmax_gym.sandbox.native.meter import Meter
from tmax_gym.sandbox.native.network import NAME_SERVER, Network, create_tap
from tmax_gym.sandbox.native.settings import Settings
from tmax_gym.sandbox.protocol import (
    SUPPORT_FOLDER,
    TESTS_FOLDER,
    Enforcement,
    LimitName,
    Private,
    Process,
    Result,
    SandboxSpec,
    Usage,
)
from tmax_gym.tasks.files import File

_T = TypeVar("_T")
_KEPT_OUTPUT = 1 << 16  # Bytes, at each end.
_names = itertools.count()


@dataclass(frozen=True)
class Site:
    """What the sandboxes of one keeper share."""

    settings: Settings
    folder: Path
    cgroup: cgroups.Parent | None
    children: Children
    crun: Crun


class Container:
    """Answers the calls of `Sandbox`, after `start`. Unwinding `cleanup` removes all of it."""

    def __init__(self, site: Site, channel: int, cleanup: ExitStack) -> None:
        self._site, self._channel, self._cleanup = site, channel, cleanup
        self._name = str(next(_names))
        self._folder = site.folder / self._name
        self._rootless = available_ids().mode != "root"
        self._network: Network | None = None
        self._roots: list[int] = []
        self._fault: OSError | None = None

    def start(self, spec: SandboxSpec) -> Mapping[LimitName, Enforcement]:
        site, cleanup = self._site, self._cleanup
        self._limits = spec.limits
        # crun copies the mounts of whoever starts it. This way that is never 1,000 overlays.
        linux.unshare(linux.CLONE_NEWNS)
        self._mount(spec)
        self._limiter = self._create_limiter()
        support = site.crun.in_memory / f"support-{self._name}"
        support.mkdir()
        cleanup.callback(shutil.rmtree, support)
        rootfs.write_files(support, "/", spec.support_files)
        config = oci.main_config(
            self._process_settings(spec.main, shielded=False),
            self._root,
            {SUPPORT_FOLDER: support, **self._limiter.views},
            self._rootless,
        )
        try:
            self._main, self.terminal = site.crun.start_on_terminal(
                config, self._limiter.join_files
            )
        except CrunError as error:
            if any(sign in str(error) for sign in ("executable file", "chdir")):
                raise TaskError(f"the image cannot start {spec.main.argv[0]}: {error}") from None
            raise
        cleanup.callback(os.close, self.terminal)
        cleanup.callback(self._main.kill)
        main = self._main.pid
        self._limiter.started(main)
        if spec.network:
            tap = _in_passing_thread(lambda: create_tap(main, spec.allowed_networks))
            self._network = Network(tap, main, site.settings.tools.pasta, site.children)
            cleanup.callback(self._network.close)
        self._meter = Meter(
            spec.limits, self._limiter, self._folder / "overlay/upper", site.children
        )
        self._roots = [main]
        return {**self._limiter.enforced, "disk": "sampled"}

    def idle(self) -> None:
        """Look after the sandbox until a call arrives."""
        if self._roots:
            self._wait([], float("inf"))

    def run(self, process: Process, timeout: float, private: Private | None) -> Result:
        self._check()
        with ExitStack() as cleanup:
            folders = self._private_folders(private.folders if private else {})
            reader, writer = os.pipe()
            cleanup.callback(os.close, reader)
            try:
                child = self._join(process, folders, writer)
            except OSError as error:
                self._check()
                if isinstance(error, CrunError) or not self._is_alive():
                    return Result(None, f"{process.argv[0]} could not start: {error}".encode())
                raise
            finally:
                os.close(writer)
            self._roots.append(child.pid)
            try:
                output, timed_out = self._follow(child, reader, time.monotonic() + timeout)
            finally:
                processes.kill_all(self._joined_processes)
                child.kill()
                del self._roots[1:]
            self._check()
            collected = {}
            for path in map(Path, private.collect if private else ()):
                data = rootfs.read_plain_file(folders[str(path.parent)], path.name, os.O_NOFOLLOW)
                if data is not None:
                    collected[str(path)] = data
        code = child.exit_code or 0
        exit_code = None if timed_out else code if code >= 0 else 128 - code
        return Result(exit_code, output, timed_out, collected)

    def put(self, folder: str, files: Sequence[File]) -> None:
        self._check()
        rootfs.write_files(self._root, folder, files)

    def usage(self, exact: bool) -> Usage:
        usage = self._meter.usage(self._living_roots(), exact)
        self._check()
        return usage

    def _mount(self, spec: SandboxSpec) -> None:
        records = self._site.settings.records
        layers = self._cleanup.enter_context(records.use(spec.image.key)).layers
        self._cleanup.callback(self._site.children.remove_tree, self._folder)
        files = {
            "/etc/hostname": f"{rootfs.HOSTNAME}\n",
            "/etc/hosts": f"127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{rootfs.HOSTNAME}\n",
            "/etc/resolv.conf": f"nameserver {NAME_SERVER}\n" if spec.network else "",
        }
        if available_ids().mode == "single":  # apt would try to become the user _apt.
            files["/etc/apt/apt.conf.d/00-single-id"] = 'APT::Sandbox::User "root";\n'
        self._root = rootfs.mount_overlay(
            self._folder / "overlay", records.layers, layers, files, self._rootless
        )
        self._cleanup.callback(linux.unmount, self._root)
        # What the verifier must get from the image, before the agent can change it.
        self._accounts = Accounts(self._root)
        if any((tests := self._root / TESTS_FOLDER[1:]).iterdir()):
            self._copy(tests, self._folder / "image-tests")

    def _copy(self, source: Path, target: Path) -> None:
        if self._site.children.spawn(["cp", "-aT", "--", source, target]).wait():
            raise OSError(f"cannot copy the image's {TESTS_FOLDER}")

    def _create_limiter(self) -> Limiter:
        if not self._site.cgroup:
            return SampledLimiter(self._limits)
        limiter = cgroups.CgroupLimiter(self._site.cgroup, self._name)
        self._cleanup.callback(limiter.remove)
        limiter.create(self._limits)
        return limiter

    def _process_settings(self, process: Process, shielded: bool) -> oci.Config:
        account = self._accounts.find(process.user)
        return oci.process_settings(process, account, self._limits, shielded)

    def _private_folders(self, contents: Mapping[str, Sequence[File]]) -> dict[str, Path]:
        folders = {place: self._folder / f"private-{next(_names)}" for place in contents}
        for place, folder in folders.items():
            folder.mkdir()
            if place == TESTS_FOLDER and (self._folder / "image-tests").exists():
                self._copy(self._folder / "image-tests", folder)
            folder.chmod(0o777)
            rootfs.write_files(folder, "/", contents[place])
        return folders

    def _join(self, process: Process, private: Mapping[str, Path], output: int) -> Child:
        """Start a process in the sandbox's namespaces, on a copy of its mounts."""
        main, root = self._main.pid, self._folder / "joined"

        def copy_mounts() -> int:
            linux.unshare(linux.CLONE_FS)
            linux.join_namespace(main, "mnt")  # From here on, this thread must import nothing.
            return linux.copy_mounts("/")

        settings = self._process_settings(process, shielded=True)
        self._limiter.allow_processes(self._limits.processes + SPARE_PROCESSES * bool(private))
        with ExitStack() as cleanup:
            copy = _in_passing_thread(copy_mounts)
            cleanup.callback(os.close, copy)
            root.mkdir(exist_ok=True)
            linux.attach_mounts(copy, root)
            cleanup.callback(linux.unmount, root)
            config = oci.joining_config(settings, root, main, private, self._rootless)
            return self._site.crun.start(config, self._limiter.join_files, output)

    def _follow(self, child: Child, reader: int, deadline: float) -> tuple[bytes, bool]:
        """Read the process's output until it ends: (output, whether it timed out)."""
        kept, dropped, timed_out = bytearray(), 0, False
        os.set_blocking(reader, False)

        def read() -> bool:
            nonlocal dropped
            with suppress(BlockingIOError):
                data = os.read(reader, 1 << 20)
                kept.extend(data)
                dropped += max(0, len(kept) - 2 * _KEPT_OUTPUT)
                del kept[_KEPT_OUTPUT:-_KEPT_OUTPUT]
                return bool(data)
            return True

        with ExitStack() as cleanup, suppress(ProcessLookupError):
            watched = [ended := linux.pidfd_open(child.pid), reader]
            cleanup.callback(os.close, ended)
            while ended not in (ready := self._wait(watched, deadline)):
                if self._channel in ready:
                    raise EOFError  # Callers wait for the reply, so it has hung up.
                if timed_out := time.monotonic() >= deadline:
                    break
                if not read():
                    watched.remove(reader)
        read()
        if dropped:
            kept[_KEPT_OUTPUT:_KEPT_OUTPUT] = b"\n[... %d bytes left out ...]\n" % dropped
        return bytes(kept), timed_out

    def _wait(self, descriptors: Sequence[int], deadline: float) -> set[int]:
        """Sample and serve the network until a descriptor or the channel is ready, or time is up."""
        while True:
            tap = self._network.waiting_on if self._network else None
            poller = select.poll()
            for descriptor in filter(None, (self._channel, tap, *descriptors)):
                poller.register(descriptor, select.POLLIN)
            pause = max(0, min(deadline, self._meter.due) - time.monotonic())
            ready = {descriptor for descriptor, _ in poller.poll(pause * 1000)}
            try:
                if time.monotonic() >= self._meter.due:
                    self._meter.tick(self._living_roots())
                if self._network and tap in ready:
                    ready.remove(tap)
                    self._network.connect(self._site.crun.in_memory)
            except OSError as error:  # Nobody is asking now, so tell the next call.
                self._fault, self._network = error, None
                self._meter.due = time.monotonic() + 1
            if ready or time.monotonic() >= deadline:
                return ready

    def _living_roots(self) -> list[int]:
        return [] if self._main.ended.is_set() else self._roots

    def _joined_processes(self) -> list[int]:
        """Those that `run` started. They cannot leave its mount namespace."""
        own = processes.mount_namespace(self._main.pid)
        everyone = processes.family(self._living_roots())
        return [pid for pid in everyone if processes.mount_namespace(pid) not in (own, None)]

    def _is_alive(self) -> bool:
        return not self._main.ended.is_set() and bool(processes.mount_namespace(self._main.pid))

    def _check(self) -> None:
        """Raise if something outside the sandbox has spoilt it."""
        if not self._is_alive():
            self._meter.usage([], exact=False)
            # From inside, nothing can send SIGKILL to PID 1, except by using up the memory.
            died_at = self._main.ended_at or time.monotonic()
            out_of_memory = self._meter.last_memory_kill > died_at - 2
            if self._main.wait(30) in (None, -signal.SIGKILL) and not out_of_memory:
                raise SandboxError("the sandbox was killed from outside")
        elif self._network:
            self._network.check()
        if self._fault:
            raise SandboxError(f"looking after the sandbox failed: {self._fault}")
        if self._meter.host_disk_filled:
            raise SandboxError(f"the disk that holds {self._site.folder.parent} is full")


def _in_passing_thread(function: Callable[[], _T]) -> _T:
    """For moves into a namespace, which an ordinary user's thread cannot take back."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()
