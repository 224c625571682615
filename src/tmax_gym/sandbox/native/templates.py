"""What all sandboxes of one image share. It is made for the first, and goes with the last."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tmax_gym.host import linux
from tmax_gym.host.ids import available_ids
from tmax_gym.images.records import Records
from tmax_gym.sandbox.native import rootfs
from tmax_gym.sandbox.native.accounts import Accounts
from tmax_gym.sandbox.native.children import Children
from tmax_gym.sandbox.native.firewall import NAME_SERVER
from tmax_gym.sandbox.protocol import TESTS_FOLDER, SandboxSpec


@dataclass(frozen=True)
class Template:
    layers: rootfs.Layers
    support: Path
    # Read from the image itself, so that the agent cannot change what the verifier gets.
    accounts: Accounts
    image_tests: Path | None


class Templates:
    def __init__(self, records: Records, folder: Path, children: Children) -> None:
        self._records, self._folder, self._children = records, folder, children
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._made: dict[object, tuple[Template, ExitStack]] = {}
        self._users: Counter[object] = Counter()

    @contextmanager
    def use(self, spec: SandboxSpec) -> Iterator[Template]:
        """The calling thread must have mounts of its own."""
        key = spec.image.key, spec.network, tuple(spec.support_files)
        with self._lock:
            if key not in self._made:
                with ExitStack() as cleanup:
                    self._made[key] = self._make(spec, cleanup), cleanup.pop_all()
            self._users[key] += 1
        try:
            yield self._made[key][0]
        finally:
            with ExitStack() as afterwards, self._lock:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    afterwards.push(self._made.pop(key)[1])

    def _make(self, spec: SandboxSpec, cleanup: ExitStack) -> Template:
        folder = self._folder / f"template-{next(self._numbers)}"
        top, support, view, tests = (folder / name for name in ("top", "support", "view", "tests"))
        cleanup.callback(self._children.remove_soon, folder)
        record = cleanup.enter_context(self._records.use(spec.image.key))
        for path in (top, support, view):
            path.mkdir(parents=True)
        rootfs.write_files(support, "/", spec.support_files)
        layers = rootfs.Layers(top, self._records.layers, record.layers)
        layers.fill_top(_settings_files(spec))
        layers.mount(view)
        try:
            has_tests = any((view / TESTS_FOLDER[1:]).iterdir())
            if has_tests:
                self._children.copy(view / TESTS_FOLDER[1:], tests)
            return Template(layers, support, Accounts(view), tests if has_tests else None)
        finally:
            linux.unmount(view)


def _settings_files(spec: SandboxSpec) -> dict[str, str]:
    files = {
        "/etc/hostname": f"{rootfs.HOSTNAME}\n",
        "/etc/hosts": f"127.0.0.1\tlocalhost\n::1\tlocalhost\n127.0.1.1\t{rootfs.HOSTNAME}\n",
        "/etc/resolv.conf": f"nameserver {NAME_SERVER}\n" if spec.network else "",
    }
    if available_ids().mode == "single":  # apt would try to become the user _apt.
        files["/etc/apt/apt.conf.d/00-single-id"] = 'APT::Sandbox::User "root";\n'
    return files
