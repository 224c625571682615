"""Starts one sandbox with crun, on an overlay of its image."""

import errno
import os
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from tmax_gym.errors import SandboxError, TaskError
from tmax_gym.host import linux
from tmax_gym.sandbox.keeper import cgroups, oci
from tmax_gym.sandbox.keeper.channel import Channel
from tmax_gym.sandbox.keeper.container import Container, Started
from tmax_gym.sandbox.keeper.crun import CrunError
from tmax_gym.sandbox.keeper.limiter import Limiter, SampledLimiter
from tmax_gym.sandbox.native.site import NativeSite
from tmax_gym.sandbox.protocol import SUPPORT_FOLDER, Enforcement, LimitName, SandboxSpec

_IMAGES_FAULTS = re.compile(
    r"executable|chdir|(Not a|Is a) directory|File exists|Too many levels|Read-only file system"
)
# At these calls the kernel says "No space left on device" of something other than a disk.
_KERNEL_LIMITS = {"`/dev/ptmx`": "kernel.pty.max", "clone": "user.max_*_namespaces"}


class NativeContainer(Container):
    _site: NativeSite

    def __init__(self, site: NativeSite, channel: Channel, cleanup: ExitStack) -> None:
        super().__init__(site, channel.fileno(), cleanup)
        self._send_descriptor = channel.send_descriptor

    def start(self, spec: SandboxSpec) -> Mapping[LimitName, Enforcement]:
        site, cleanup = self._site, self._cleanup
        self._begin(spec)
        template = cleanup.enter_context(site.templates.use(spec))
        template.layers.mount(site.root, changes=self._folder)
        cleanup.callback(linux.unmount, site.root)
        limiter = self._create_limiter()
        volumes = self._furnish(site.root) if spec.membership else []
        first = self._group.first_member if self._group and not spec.has_own_network else None
        config = oci.main_config(
            self._settings(spec.main, template.accounts, shielded=False),
            spec,
            site.root,
            {SUPPORT_FOLDER: template.support, **limiter.views},
            volumes,
            site.nests_users,
            first.pid if first else None,
        )
        # Holding it back takes a second crun, which a lone sandbox has no need of.
        meanwhile = self._link if spec.membership else None
        try:
            main, self._terminal = site.crun.start_on_terminal(
                config, limiter.join_files, meanwhile
            )
        except CrunError as error:
            if _IMAGES_FAULTS.search(str(error)):
                raise TaskError(f"the image cannot start {spec.main.argv[0]}: {error}") from None
            for sign, setting in _KERNEL_LIMITS.items():
                if f"{sign}: {os.strerror(errno.ENOSPC)}" in str(error):
                    raise SandboxError(f"too many sandboxes for the sysctl {setting}") from error
            raise
        cleanup.callback(os.close, self._terminal)
        cleanup.callback(main.kill)
        self._root = site.root
        with suppress(OSError):  # It may have ended already.
            self._root = self._hold(Path(f"/proc/{main.pid}/root"))
        if not meanwhile:
            self._link(main.pid)
        written = [self._folder / "upper"]
        return self._look_after(
            Started(
                main,
                limiter,
                written,
                template.accounts,
                template.image_tests,
                template.layers.mount,
            )
        )

    def _create_limiter(self) -> Limiter:
        if not self._site.cgroup:
            return SampledLimiter(self._spec.limits)
        limiter = cgroups.CgroupLimiter(self._site.cgroup.child(self._name))
        self._cleanup.callback(limiter.remove)
        limiter.create(self._spec.limits)
        return limiter

    def hand_over_terminal(self) -> None:
        self._send_descriptor(self._terminal)
