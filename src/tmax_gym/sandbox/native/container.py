"""One sandbox, inside the keeper. It has a thread to itself, with mounts of its own."""

import itertools
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from tmax_gym.errors import TaskError
from tmax_gym.host import linux
from tmax_gym.sandbox.native import cgroups, oci, rootfs
from tmax_gym.sandbox.native.crun import CrunError
from tmax_gym.sandbox.native.joining import Joiner
from tmax_gym.sandbox.native.limiter import SPARE_PROCESSES, Limiter, SampledLimiter
from tmax_gym.sandbox.native.meter import Meter
from tmax_gym.sandbox.native.network import Network
from tmax_gym.sandbox.native.site import Site
from tmax_gym.sandbox.native.watch import Watch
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

_names = itertools.count()


class Container:
    """Answers the calls of `Sandbox`, after `start`. Unwinding `cleanup` removes all of it."""

    def __init__(self, site: Site, channel: int, cleanup: ExitStack) -> None:
        self._site, self._channel, self._cleanup = site, channel, cleanup
        self._name = str(next(_names))
        self._folder = site.folder / self._name
        self._watch: Watch
        self._started = False

    def start(self, spec: SandboxSpec) -> Mapping[LimitName, Enforcement]:
        site, cleanup = self._site, self._cleanup
        self._limits = spec.limits
        # crun copies the mounts of whoever starts it. This way that is never 1,000 overlays.
        linux.unshare(linux.CLONE_NEWNS)
        cleanup.callback(site.children.remove_soon, self._folder)
        self._template = cleanup.enter_context(site.templates.use(spec))
        self._folder.mkdir()
        self._template.layers.mount(site.root, changes=self._folder)
        cleanup.callback(linux.unmount, site.root)
        self._limiter = self._create_limiter()
        config = oci.main_config(
            self._process_settings(spec.main, shielded=False),
            site.root,
            {SUPPORT_FOLDER: self._template.support, **self._limiter.views},
            self._site.rootless,
        )
        try:
            main, self.terminal = site.crun.start_on_terminal(config, self._limiter.join_files)
        except CrunError as error:
            if any(sign in str(error) for sign in ("executable file", "chdir")):
                raise TaskError(f"the image cannot start {spec.main.argv[0]}: {error}") from None
            raise
        cleanup.callback(os.close, self.terminal)
        cleanup.callback(main.kill)
        self._limiter.started(main.pid)
        network = None
        if spec.network:
            network = Network(site, main.pid, spec.allowed_networks)
            cleanup.callback(network.close)
        meter = Meter(spec.limits, self._limiter, self._folder / "upper", site.children)
        self._watch, self._started = Watch(main, meter, network, self._channel), True
        return {**self._limiter.enforced, "disk": "sampled"}

    def idle(self) -> None:
        """Look after the sandbox until a call arrives."""
        if self._started:
            self._watch.wait([], float("inf"))

    def run(self, process: Process, timeout: float, private: Private | None) -> Result:
        self._watch.check()
        folders = self._private_folders(private.folders if private else {})
        self._limiter.allow_processes(self._limits.processes + SPARE_PROCESSES)
        joiner = Joiner(self._site, self._watch, self._limiter, self._folder / "joined")
        result = joiner.run(self._process_settings(process, shielded=True), folders, timeout)
        self._limiter.allow_processes(self._limits.processes)
        self._watch.check()
        collected = {}
        for path in map(Path, private.collect if private else ()):
            data = rootfs.read_plain_file(folders[str(path.parent)], path.name, os.O_NOFOLLOW)
            if data is not None:
                collected[str(path)] = data
        return replace(result, collected=collected)

    def put(self, folder: str, files: Sequence[File]) -> None:
        self._watch.check()
        rootfs.write_files(self._site.root, folder, files)

    def usage(self, exact: bool) -> Usage:
        return self._watch.usage(exact)

    def _create_limiter(self) -> Limiter:
        if not self._site.cgroup:
            return SampledLimiter(self._limits)
        limiter = cgroups.CgroupLimiter(self._site.cgroup, self._name)
        self._cleanup.callback(limiter.remove)
        limiter.create(self._limits)
        return limiter

    def _process_settings(self, process: Process, shielded: bool) -> oci.Config:
        account = self._template.accounts.find(process.user)
        return oci.process_settings(process, account, self._limits, shielded)

    def _private_folders(self, contents: Mapping[str, Sequence[File]]) -> dict[str, Path]:
        folders = {place: self._folder / f"private-{next(_names)}" for place in contents}
        for place, folder in folders.items():
            folder.mkdir()
            if place == TESTS_FOLDER and self._template.image_tests:
                self._site.children.copy(self._template.image_tests, folder)
            folder.chmod(0o777)
            rootfs.write_files(folder, "/", contents[place])
        return folders
