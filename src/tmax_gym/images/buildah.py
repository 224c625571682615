"""Runs buildah on our own store, whatever the user's own container settings are."""

import fcntl
import json
import os
import re
import resource
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tmax_gym.host import leases
from tmax_gym.host.ids import available_ids
from tmax_gym.host.launcher import in_namespaces
from tmax_gym.host.room import free_bytes
from tmax_gym.host.tools import Tools, pasta_can_run
from tmax_gym.images import recipes
from tmax_gym.images.contexts import on_disk
from tmax_gym.images.following import follow, memory_limit, stall_limit
from tmax_gym.images.layout import write_hollow_image
from tmax_gym.images.mishaps import Mishaps
from tmax_gym.images.recipes import BuildError
from tmax_gym.images.registries import Registries
from tmax_gym.images.storage import Storage
from tmax_gym.tasks.model import ImageRecipe

_AT_ONCE, _RESERVE_BYTES = 200, 256 << 10
# Started by root, pasta drops the right to open the namespace that buildah names. Open it for it.
_PASTA_WRAPPER = """#!/bin/sh
for argument; do
    shift
    if [ "$previous" = --netns ]; then exec <"$argument"; argument=/proc/self/fd/0; fi
    set -- "$@" "$argument"
    previous=$argument
done
exec {} --runas 0 --no-netns-quit "$@"
"""


@dataclass(frozen=True)
class Buildah:
    """Use inside `Buildah.session`."""

    store: Path
    tools: Tools
    workspace: Path

    @classmethod
    @contextmanager
    def session(cls, store: Path, tools: Tools, alone: bool = False) -> Iterator["Buildah"]:
        """With `alone`, waits until no other session is open, and holds them off."""
        _keep_room_to_remove(store)
        with leases.lease(store / "work") as workspace:
            buildah = cls(store, tools, workspace)
            try:
                for folder in leases.abandoned(workspace.parent):
                    _remove(folder)
                buildah._write_settings()
                buildah._sweep()
                with leases.locked(store, fcntl.LOCK_EX if alone else fcntl.LOCK_SH):
                    yield buildah
            finally:
                _remove(workspace)

    def pull(self, name: str, timeout: float) -> None:
        """By its full name. The logins reach no disk, and no build."""
        registries, source = Registries(name), f"docker://{name}"  # Never "dir:", or the like.
        (self.workspace / "registries.conf").write_text(registries.settings(), "utf-8")
        with os.fdopen(os.memfd_create("logins"), "w") as logins:
            print(registries.logins(), file=logins, flush=True)
            options = [f"--authfile=/proc/self/fd/{logins.fileno()}", *self._registry_options()]

            def pull(left: float, stall: float) -> None:
                files, checks = [logins.fileno()], [stall_limit(stall)]
                self._run("pull", *options, source, timeout=left, files=files, checks=checks)

            recipes.pull_patiently(pull, timeout)

    def build(self, recipe: ImageRecipe, tag: str, tidy: bool = True) -> None:
        assert recipe.context
        (file := self.workspace / "Dockerfile").write_text(
            recipes.dockerfile(recipe), "utf-8", "surrogateescape"
        )
        # For a base whose name takes more working out than `base_images` does.
        (self.workspace / "registries.conf").write_text(Registries("").settings(), "utf-8")
        options = ["--layers", "--force-rm", "--format=docker", "--pull=missing"]
        options += [f"--runtime={self.tools.crun}", "--runtime-flag=cgroup-manager=disabled"]
        options += [f"--runtime-flag=root={self.workspace / 'crun'}"]
        # Never the host's network: set-up scripts start servers, and talk to localhost.
        options += ["--network=pasta" if pasta_can_run() else "--network=none"]
        # buildah's default limits are above what it may be allowed to set.
        for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            options += ["--ulimit={0}={1}:{1}".format(name, resource.getrlimit(kind)[1])]
        options += [*self._registry_options(), f"--file={file}", f"--tag={tag}"]
        options += [f"--build-arg={name}={value}" for name, value in recipe.arguments.items()]
        options += [f"--target={recipe.target}"] * bool(recipe.target)
        folder, entries = recipe.context, recipes.context(recipe) if tidy else []
        if tidy:
            folder = on_disk(entries, folder, self.workspace / "context")
        mishaps = Mishaps(entries, lambda: free_bytes(self.store))
        self._build([*options, str(folder)], tag, recipe.build_timeout, mishaps)

    def _build(self, arguments: Sequence[str], tag: str, timeout: float, mishaps: Mishaps) -> None:
        """A step may be cached before its mishap stops the build. No other build must get it."""
        began, sound, spoilt = time.time(), list[str](), list[str]()

        def read(line: str) -> str:
            if cached := re.fullmatch(r"--> (\w{12})\n", line):
                (spoilt if mishaps.found else sound).append(cached[1])
            mishaps.read(line)
            return mishaps.found

        checks = [lambda _: mishaps.found, memory_limit()]
        try:
            with mishaps.looking():
                self._run("build", *arguments, timeout=timeout, checks=checks, read=read)
        except BuildError as error:
            if error.mishap:
                latest = Storage(self.store / "storage").last_steps(began, tag)
                self.remove([step for step in latest if step[:12] not in sound])  # Not yet printed.
                self.remove(spoilt[::-1], "--force")  # With the container of the next step.
            raise mishaps.explain(error) from None

    def tag(self, name: str, tag: str) -> None:
        self._run("tag", name, tag)

    def save(self, name: str, archive: Path) -> None:
        # A colon in the path would start a tag.
        (link := self.workspace / "saved.tar").symlink_to(archive.absolute())
        self._run("push", *self._registry_options(), name, f"docker-archive:{link}", timeout=3600)

    def load(self, archive: Path, tag: str) -> None:
        """From a file that `docker save` wrote."""
        source = f"docker-archive:{archive}"
        log = self._run("pull", "--quiet", *self._registry_options(), source, timeout=3600)
        self.tag(log.split()[-1], tag)

    def remove(self, names: Sequence[str], *options: str) -> None:
        """An image goes with its last tag, and so do the cached steps that only it used."""
        for start in range(0, len(names), _AT_ONCE):
            with suppress(BuildError):  # Some are gone already, or the base of another image.
                self._run("rmi", *options, "--", *names[start : start + _AT_ONCE])

    def remove_layers(self, digests: Sequence[str]) -> None:
        """buildah removes layers only with an image, so this makes one of them."""
        write_hollow_image(folder := self.workspace / "hollow", digests)
        with suppress(BuildError):
            log = self._run("pull", "--quiet", *self._registry_options(), f"oci:{folder}")
            self.remove(log.split()[-1:])

    def remove_all(self) -> None:
        for part in ("state", "storage"):
            with suppress(FileNotFoundError):  # At once: half a store would pass for a whole one.
                (self.store / part).rename(self.workspace / part)

    def inspect(self, tag: str) -> tuple[str, dict[str, Any]]:
        """The image's id and its settings."""
        details = json.loads(self._run("inspect", "--type=image", tag, keep_all=True))
        return details["FromImageID"], details["Docker"]["config"] | details["OCIv1"]["config"]

    def measure(self, paths: Sequence[Path]) -> int:
        """In bytes of the disk. Only the namespace's root may enter every folder of a layer."""
        command = ["du", "-sk", "--", *map(str, paths)]
        lines = follow(command, os.environ, 600, keep_all=True).splitlines()
        return sum(int(line.split()[0]) << 10 for line in lines)

    def _sweep(self) -> None:
        """Remove what killed builds left. Their containers look live, so only when none runs."""
        with suppress(BlockingIOError), leases.locked(self.store, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if any((self.store / "storage/overlay-containers").glob("*/userdata")):
                with suppress(BuildError):
                    self._run("rm", "--all")

    def _registry_options(self) -> list[str]:
        policy = _users_file("policy.json") or self.workspace / "policy.json"
        return [f"--signature-policy={policy}"]

    def _write_settings(self) -> None:
        helpers = [str(self.tools.netavark.parent), str(self.workspace)]
        settings = {
            "containers.conf": (
                f"[containers]\nseccomp_profile = {json.dumps(str(self.tools.seccomp_profile))}\n"
                f"[engine]\nhelper_binaries_dir = {json.dumps(helpers)}\n"
                f'[network]\nnetwork_backend = "netavark"\n'
                f"network_config_dir = {json.dumps(str(self.workspace))}\n"
            ),
            "storage.conf": '[storage]\ndriver = "overlay"\n',
            "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
            "registries.conf": "",
            "pasta": _PASTA_WRAPPER.format(shlex.quote(str(self.tools.pasta))),
        }
        for name, text in settings.items():
            (self.workspace / name).write_text(text)
        (self.workspace / "pasta").chmod(0o700)
        (self.workspace / "registries.conf.d").mkdir()

    def _run(self, *arguments: str, timeout: float = 600, **options: Any) -> str:
        """`options` are those of `follow`."""
        workspace, ids = self.workspace, available_ids()
        command = [
            str(self.tools.buildah),
            f"--root={self.store / 'storage'}",
            f"--runroot={self.store / 'state'}",
            "--storage-driver=overlay",
            *["--storage-opt=overlay.ignore_chown_errors=true"] * (ids.mode == "single"),
            "--cgroup-manager=cgroupfs",
            f"--registries-conf={workspace / 'registries.conf'}",
            f"--registries-conf-dir={workspace / 'registries.conf.d'}",
            *arguments,
        ]
        env = os.environ | {
            "CONTAINERS_CONF": str(workspace / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(workspace / "storage.conf"),
            "BUILDAH_ISOLATION": "oci" if ids.mode == "root" else "rootless",
            "TMPDIR": str(workspace),
        }
        # Unlike Docker, buildah takes it for an error if what these name is missing.
        for name, file in (("DOCKER_CONFIG", "config.json"), ("REGISTRY_AUTH_FILE", "")):
            if not Path(env.get(name, ""), file).is_file():
                env.pop(name, None)
        if ids.uids:  # Tell buildah that its user namespace is made, and whose it is.
            env["_CONTAINERS_USERNS_CONFIGURED"] = "done"
            env["_CONTAINERS_ROOTLESS_UID"] = str(os.geteuid())
            env["_CONTAINERS_ROOTLESS_GID"] = str(os.getegid())
        if options.get("keep_all"):
            command.insert(1, "--log-level=fatal")
        return follow(command, env, timeout, **options)


def _keep_room_to_remove(store: Path) -> None:
    """buildah writes its index anew to remove an image, which a full disk would not let it."""
    reserve, size = store / "reserve", _RESERVE_BYTES + 2 * Storage.index_size(store / "storage")
    if (free := free_bytes(store)) < size:
        reserve.unlink(missing_ok=True)
    elif free > 4 * size:
        with suppress(OSError), reserve.open("ab") as file:
            os.posix_fallocate(file.fileno(), 0, size)


def _users_file(name: str) -> Path | None:
    places = Path("~/.config/containers").expanduser() / name, Path("/etc/containers") / name
    return next((path for path in places if os.access(path, os.R_OK)), None)


def _remove(folder: Path) -> None:
    # Builds leave files of subordinate ids, which only the namespace's root may remove.
    command = ["rm", "-rf", "--", str(folder)]
    if subprocess.run(command, capture_output=True).returncode:
        subprocess.run(in_namespaces(command), capture_output=True)
