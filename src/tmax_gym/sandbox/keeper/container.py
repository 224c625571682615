"""One sandbox, inside the keeper. It has a thread to itself, with mounts of its own."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from ipaddress import IPv4Interface
from pathlib import Path

from tmax_gym.errors import TaskError
from tmax_gym.host import linux
from tmax_gym.sandbox.keeper import oci, procfs, rootfs, waiting
from tmax_gym.sandbox.keeper.accounts import Accounts
from tmax_gym.sandbox.keeper.blanks import Blank
from tmax_gym.sandbox.keeper.changes import find_changes
from tmax_gym.sandbox.keeper.children import Child
from tmax_gym.sandbox.keeper.groups import Group
from tmax_gym.sandbox.keeper.joining import Job, Joiner
from tmax_gym.sandbox.keeper.limiter import SPARE_PROCESSES, Limiter
from tmax_gym.sandbox.keeper.meter import Meter
from tmax_gym.sandbox.keeper.network import Network
from tmax_gym.sandbox.keeper.programs import find_programs
from tmax_gym.sandbox.keeper.site import Site
from tmax_gym.sandbox.keeper.watch import Watch
from tmax_gym.sandbox.protocol import (
    IMAGE_FOLDER,
    SUPPORT_FOLDER,
    TESTS_FOLDER,
    Change,
    Enforcement,
    LimitName,
    Private,
    Process,
    Program,
    Result,
    SandboxSpec,
    Usage,
)
from tmax_gym.tasks.files import File

_names = itertools.count()


@dataclass(frozen=True)
class Started:
    main: Child
    limiter: Limiter
    written: Sequence[Path]  # The folders that hold what it writes. Empty if they are unknown.
    # As the image has them, so that the agent cannot change what the verifier gets.
    accounts: Accounts
    image_tests: Path | None
    mount_image: Callable[[Path], None]  # Read-only, as it was. Raises NoImageError.


class NoImageError(OSError):
    """The image's files cannot be reached apart from the sandbox's."""


class Container:
    """Answers the calls of `Sandbox`. Unwinding `cleanup` removes all of it.

    A backend adds `start`, which calls `_begin`, `_furnish`, `_link` and `_look_after` in turn.
    """

    _root: Path  # The sandbox's files as it sees them. `start` sets it.

    def __init__(self, site: Site, channel: int, cleanup: ExitStack) -> None:
        self._site, self._channel, self._cleanup = site, channel, cleanup
        self._name = str(next(_names))
        self._folder = site.folder / self._name
        self._group: Group | None = None
        self._network: Network | None = None
        self._volumes: list[Path] = []
        self._jobs: dict[int, Job] = {}
        self._started: Started | None = None

    def idle(self) -> None:
        """Look after the sandbox until a call arrives."""
        if self._started:
            self._watch.wait([], float("inf"))

    def run(self, process: Process, timeout: float, private: Private | None) -> Result:
        assert self._started
        self._watch.check()
        limiter, limit = self._started.limiter, self._spec.limits.processes
        settings = self._settings(process, self._started.accounts, shielded=True)
        private = private or Private({})
        with ExitStack() as cleanup:
            blanks = self._blanks(private.blanks, cleanup)
            mounts = self._private_mounts(private, blanks)
            cleanup.enter_context(self._meter.lending([mounts[place] for place in private.folders]))
            limiter.allow_processes(limit + SPARE_PROCESSES)
            attached = [(ours, place, place in private.sealed) for place, ours in mounts.items()]
            result = self._joiner.run(settings, attached, timeout)
            limiter.allow_processes(limit)
            self._watch.check()
            blanked = tuple(blank.path for blank in blanks if blank.hid_something())
            breached = any(blank.gave_way() for blank in blanks)
        collected = {}
        for path in map(Path, private.collect):
            data = rootfs.read_plain_file(mounts[str(path.parent)], path.name, os.O_NOFOLLOW)
            if data is not None:
                collected[str(path)] = data
        return replace(result, collected=collected, blanked=blanked, breached=breached)

    def programs(self, names: Sequence[str], search_path: str) -> Sequence[Program]:
        self._watch.check()
        if not (self._watch.is_alive() and self._image):
            return []
        return find_programs(self._image, self._root, names, search_path)

    def spawn(self, process: Process) -> int:
        self._watch.check()
        settings = self._settings(process, Accounts(self._root), shielded=False)
        self._jobs[job := next(_names)] = self._joiner.spawn(settings)
        return job

    def follow(self, job: int, timeout: float, kill: bool) -> Result:
        result = self._joiner.follow(self._jobs[job], timeout, kill)
        self._watch.check()
        if kill or not result.timed_out:
            self._joiner.release(self._jobs.pop(job))
        return result

    def put(self, folder: str, files: Sequence[File]) -> None:
        self._watch.check()
        rootfs.write_files(self._root, folder, files)

    def get(self, path: str, exclude: Sequence[str]) -> Sequence[File]:
        files = rootfs.read_tree(self._root, path, exclude)
        self._watch.check()
        return files

    def changes(self, max_bytes: int) -> Sequence[Change] | None:
        image = self._image if self._watch.is_alive() else None
        changes = find_changes(image, self._root, max_bytes) if image else None
        self._watch.check()
        return changes

    def set_network(self, way_out: bool) -> None:
        self._watch.check()
        try:
            self._connect(self._watch.main.pid, way_out and self._watch.is_alive())
        except OSError:
            if self._watch.is_alive():
                raise
        self._watch.network = self._network

    def awaits_input(self, mark: bytes, mute: bool) -> tuple[object, ...] | None:
        roots = self._watch.roots()
        wait = waiting.awaits_input(roots[0], mark, mute) if roots else None
        return astuple(wait) if wait else None

    def usage(self, exact: bool) -> Usage:
        return self._watch.usage(exact)

    def _begin(self, spec: SandboxSpec) -> None:
        self._spec = spec
        # crun copies the mounts of whoever starts it. This way that is never 1,000 sandboxes'.
        linux.unshare(linux.CLONE_NEWNS)
        self._cleanup.callback(self._site.children.remove_soon, self._folder)
        self._folder.mkdir()
        if spec.membership:
            self._group = self._cleanup.enter_context(self._site.groups.use(spec.membership.group))
            first = self._group.first_member
            if spec.membership.shares_network and (not first or first.ended.is_set()):
                raise TaskError("the service whose network it shares has ended")
        self._cleanup.callback(self._connect, 0, False)

    def _furnish(self, root: Path) -> list[oci.Attachment]:
        """Write its name files, before it has run. Returns the volumes that are to be mounted."""
        spec, group = self._spec, self._group
        if not spec.host_access.network:
            rootfs.write_files(root, "/", rootfs.name_files(spec))
        if not (group and spec.membership):
            return []
        volumes = sorted(spec.membership.volumes, key=lambda volume: volume.target)
        places = [
            (group.volume(v, root) if v.name else None, v.target, v.read_only) for v in volumes
        ]
        self._volumes = [place for place, _, read_only in places if place and not read_only]
        return places

    def _link(self, pid: int) -> None:
        if self._group and self._spec.membership:
            for number, address in enumerate(self._spec.membership.addresses, 1):
                self._group.link(pid, f"eth{number}", IPv4Interface(address))
        self._connect(pid, self._spec.network)

    def _look_after(self, started: Started) -> Mapping[LimitName, Enforcement]:
        site, limiter = self._site, started.limiter
        if not self._spec.host_access.privileged:
            procfs.seal(started.main.pid)
        limiter.started(started.main.pid)
        if self._group:
            self._group.first_member = self._group.first_member or started.main
        written = [*started.written, *self._volumes]
        self._meter = meter = Meter(self._spec.limits, limiter, written, site)
        self._watch = Watch(started.main, meter, self._network, self._channel)
        self._joiner = Joiner(site, self._watch, limiter, self._folder / "joined")
        self._cleanup.callback(self._joiner.close)
        self._started = started
        return {**limiter.enforced, "disk": "sampled" if started.written else "none"}

    def _hold(self, folder: Path) -> Path:
        """A name for that folder which outlasts the process that it was reached through."""
        held = self._cleanup.enter_context(rootfs.opened(folder))
        return Path(f"/proc/{os.getpid()}/fd/{held}")

    def _connect(self, pid: int, way_out: bool) -> None:
        if way_out and not self._network and self._spec.has_own_network:
            self._network = Network(self._site, pid, self._spec.allowed_networks)
        elif self._network and not way_out:
            self._network.close()
            self._network = None

    def _settings(self, process: Process, accounts: Accounts, shielded: bool) -> oci.Config:
        return oci.process_settings(process, accounts.find(process.user), self._spec, shielded)

    @cached_property
    def _image(self) -> Path | None:
        assert self._started
        (view := self._folder / "image").mkdir(exist_ok=True)
        try:
            self._started.mount_image(view)
        except NoImageError:
            return None
        self._cleanup.callback(linux.unmount, view)
        return view

    def _blanks(self, paths: Sequence[str], cleanup: ExitStack) -> list[Blank]:
        if not (paths and self._watch.is_alive() and self._image):
            return []
        absent = [path for path in paths if rootfs.read_plain_file(self._image, path) is None]
        return [Blank(self._root, self._watch.main.pid, path, cleanup) for path in absent]

    def _private_mounts(self, private: Private, blanks: Sequence[Blank]) -> dict[str, Path]:
        """Our files and folders, by their place in the sandbox."""
        assert self._started
        folders = {place: self._folder / f"private-{next(_names)}" for place in private.folders}
        for place, folder in folders.items():
            folder.mkdir()
            if place == TESTS_FOLDER and self._started.image_tests:
                self._site.children.copy(self._started.image_tests, folder)
            folder.chmod(0o777)
            rootfs.write_files(folder, "/", private.folders[place])
        folders |= {
            str(path): folders[str(path.parent)] / path.name for path in map(Path, private.sealed)
        }
        if SUPPORT_FOLDER in folders and self._watch.is_alive() and self._image:
            folders[IMAGE_FOLDER] = self._image
        for blank in blanks:
            if blank.is_held:
                folders[blank.path] = self._folder / f"private-{next(_names)}"
                folders[blank.path].touch()
        return folders
