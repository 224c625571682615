"""Starts one OCI config with crun. Clean-up is ours: namespaces end with their processes."""

import itertools
import json
import os
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from tmax_gym.host import linux
from tmax_gym.host.tools import Tools
from tmax_gym.sandbox.native.channel import receive_descriptor
from tmax_gym.sandbox.native.children import Child, Children
from tmax_gym.sandbox.native.oci import Config
from tmax_gym.sandbox.native.seccomp import seccomp_settings

_JOIN_THEN_RUN = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'
_START_SECONDS = 120


class CrunError(OSError):
    pass


class Crun:
    def __init__(self, tools: Tools, in_memory: Path, children: Children) -> None:
        self._in_memory = in_memory
        self._program, self._children = tools.crun, children
        self._seccomp = seccomp_settings(tools.seccomp_profile)
        self._numbers = itertools.count()
        # Unless its file is read-only, crun copies itself into memory and starts over each time.
        with suppress(OSError):
            kept = os.statvfs(self._program).f_flag & (linux.MS_NOSUID | linux.MS_NODEV)
            linux.mount(self._program, self._program, flags=linux.MS_BIND)
            read_only = linux.MS_REMOUNT | linux.MS_BIND | linux.MS_RDONLY
            linux.mount("", self._program, flags=read_only | kept)

    def start_on_terminal(self, config: Config, join_files: Sequence[Path]) -> tuple[Child, int]:
        """The process, and the master side of its terminal."""
        with socket.socket(socket.AF_UNIX) as console:
            child = self._start(config, join_files, {}, console)
            try:
                with console.accept()[0] as connection:
                    return child, receive_descriptor(connection)
            except BaseException:
                child.kill()
                raise

    def start(self, config: Config, join_files: Sequence[Path], output: int) -> Child:
        return self._start(config, join_files, {1: output, 2: output}, None)

    def _start(
        self,
        config: Config,
        join_files: Sequence[Path],
        descriptors: Mapping[int, int],
        console: socket.socket | None,
    ) -> Child:
        name = str(next(self._numbers))
        bundle, state = self._in_memory / f"bundle-{name}", self._in_memory / "state"
        bundle.mkdir()
        try:
            os.chdir(bundle)  # A socket's path must be short.
            config["linux"]["seccomp"] = self._seccomp
            Path("config.json").write_text(
                json.dumps(config, ensure_ascii=False), "utf-8", "replace"
            )
            command = [str(self._program), f"--root={state}", "--cgroup-manager=disabled"]
            command += ["--log=log", "--log-format=json"]
            command += ["run", "--detach", "--no-new-keyring", "--pid-file=pid"]
            if console:
                console.bind("console")
                console.listen()
                command.append("--console-socket=console")
            if join_files:
                command = [
                    "/bin/sh",
                    "-c",
                    _JOIN_THEN_RUN,
                    "sh",
                    *map(str, join_files),
                    "--",
                    *command,
                ]
            since = time.monotonic()
            crun = self._children.spawn([*command, name], descriptors)
            if (code := crun.wait(_START_SECONDS)) != 0:
                crun.kill()
                raise CrunError(_last_message(bundle / "log") or f"crun ended with code {code}")
            return self._children.adopt(int(Path("pid").read_text()), since)
        finally:
            os.chdir("/")
            for folder in (bundle, state / name):
                shutil.rmtree(folder, ignore_errors=True)


def _last_message(log: Path) -> str:
    try:
        return str(json.loads(log.read_text(errors="replace").splitlines()[-1])["msg"])
    except (OSError, LookupError, ValueError):
        return ""
