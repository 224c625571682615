"""Starts one OCI config with crun. Clean-up is ours: namespaces end with their processes."""

import itertools
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from tmax_gym.host import linux
from tmax_gym.sandbox.keeper.channel import receive_descriptor
from tmax_gym.sandbox.keeper.children import Child, Children
from tmax_gym.sandbox.keeper.oci import Config
from tmax_gym.sandbox.keeper.seccomp import seccomp_settings

_JOIN_THEN_RUN = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'
_START_SECONDS = 120


class CrunError(OSError):
    pass


class Crun:
    def __init__(self, program: Path, profile: Path, in_memory: Path, children: Children) -> None:
        self._in_memory = in_memory
        self._program, self._children = program, children
        self._seccomp = seccomp_settings(profile)
        self._numbers = itertools.count()
        # Unless its file is read-only, crun copies itself into memory and starts over each time.
        with suppress(OSError):
            linux.mount(self._program, self._program, flags=linux.MS_BIND)
            linux.make_read_only(self._program)

    def start_on_terminal(
        self, config: Config, join_files: Sequence[Path], meanwhile: Callable[[int], None] | None
    ) -> tuple[Child, int]:
        """The process, and the master side of its terminal.

        `meanwhile` gets its pid once the container is made, before its program starts.
        """
        with socket.socket(socket.AF_UNIX) as console:
            child = self._start(config, join_files, {}, console, meanwhile)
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
        meanwhile: Callable[[int], None] | None = None,
    ) -> Child:
        name = str(next(self._numbers))
        bundle, state = self._in_memory / f"bundle-{name}", self._in_memory / "state"
        bundle.mkdir()
        try:
            os.chdir(bundle)  # A socket's path must be short.
            if "CAP_SYS_ADMIN" not in config["process"]["capabilities"]["bounding"]:
                config["linux"]["seccomp"] = self._seccomp  # It would refuse what that allows.
            Path("config.json").write_text(
                json.dumps(config, ensure_ascii=False), "utf-8", "replace"
            )
            crun = [str(self._program), f"--root={state}", "--cgroup-manager=disabled"]
            crun += [f"--log={bundle / 'log'}", "--log-format=json"]
            command = [*crun, "create"] if meanwhile else [*crun, "run", "--detach"]
            command += ["--no-new-keyring", "--pid-file=pid"]
            if console:
                console.bind("console")
                console.listen()
                command.append("--console-socket=console")
            if join_files:
                command[:0] = ["/bin/sh", "-c", _JOIN_THEN_RUN, "sh", *map(str, join_files), "--"]
            since = time.monotonic()
            self._call([*command, name], descriptors, bundle)
            child = self._children.adopt(int(Path("pid").read_text()), since)
            if meanwhile:
                with ExitStack() as on_failure:
                    on_failure.callback(child.kill)
                    meanwhile(child.pid)
                    self._call([*crun, "start", name], {}, bundle)
                    on_failure.pop_all()
            return child
        finally:
            os.chdir("/")
            for folder in (bundle, state / name):
                shutil.rmtree(folder, ignore_errors=True)

    def _call(self, command: list[str], descriptors: Mapping[int, int], bundle: Path) -> None:
        crun = self._children.spawn(command, descriptors)
        # If its second fork fails, as amid a fork bomb, it may exit with 0 all the same.
        if (code := crun.wait(_START_SECONDS)) != 0 or not (bundle / "pid").exists():
            crun.kill()
            raise CrunError(_last_message(bundle / "log") or f"crun ended with code {code}")


def _last_message(log: Path) -> str:
    try:
        return str(json.loads(log.read_text(errors="replace").splitlines()[-1])["msg"])
    except (OSError, LookupError, ValueError):
        return ""
