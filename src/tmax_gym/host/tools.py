"""Finds crun, buildah, pasta and netavark, and installs them on first use."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tmax_gym.errors import SandboxError
from tmax_gym.host import paths, pins
from tmax_gym.host.progress import report

_PACKAGES = (pins.CRUN, pins.BUILDAH, pins.SECCOMP_PROFILE, pins.NETAVARK, pins.PASTA)
_OLDEST_ACCEPTED = {"crun": (1, 21), "buildah": (1, 39)}
_NETAVARK_FOLDERS = ("libexec/podman", "lib/podman")
_SECCOMP_PROFILE = "share/containers/seccomp.json"


@dataclass(frozen=True)
class Tools:
    crun: Path
    buildah: Path
    pasta: Path
    netavark: Path
    seccomp_profile: Path


def find_tools() -> Tools:
    """Our own copies if we have them, else the system's if they will do, else install ours."""
    # The programs find their libraries by absolute path, so a home that has moved needs new ones.
    digest = hashlib.sha256(repr((_PACKAGES, str(paths.home()))).encode()).hexdigest()[:8]
    prefix = paths.home() / f"tools-{platform.machine()}-{digest}"
    complete = prefix / "complete"
    if not complete.exists():
        if tools := _system_tools():
            return tools
        try:
            _install(prefix, complete)
        except OSError as error:
            raise SandboxError(f"cannot install the tools into {prefix}: {error}") from None
    parts = "bin/crun", "bin/buildah", "bin/pasta", "lib/podman/netavark", _SECCOMP_PROFILE
    return Tools(*(prefix / part for part in parts))


def _install(prefix: Path, complete: Path) -> None:
    from filelock import FileLock  # The keeper imports this module, and needs neither.

    from tmax_gym.host import conda

    with FileLock(f"{prefix}.lock"):
        if not complete.exists():
            report(f"installing crun, buildah and pasta into {prefix} (once)")
            shutil.rmtree(prefix, ignore_errors=True)
            conda.install(_PACKAGES, prefix, glibc=platform.libc_ver()[1] or "0")
            complete.touch()


def _system_tools() -> Tools | None:
    crun, buildah, pasta = (shutil.which(name) for name in ("crun", "buildah", "pasta"))
    if not (crun and buildah and pasta):
        return None
    prefix = Path(buildah).resolve().parent.parent
    helpers = os.pathsep.join(str(prefix / folder) for folder in _NETAVARK_FOLDERS)
    netavark = shutil.which("netavark", path=helpers)
    profile = prefix / _SECCOMP_PROFILE
    recent = all(_version(name) >= oldest for name, oldest in _OLDEST_ACCEPTED.items())
    if netavark and profile.exists() and recent:
        return Tools(Path(crun), Path(buildah), Path(pasta), Path(netavark), profile)
    return None


def _version(program: str) -> tuple[int, ...]:
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    found = re.search(r"(\d+)\.(\d+)", output)
    return tuple(map(int, found.groups())) if found else ()


def pasta_can_run() -> bool:
    return os.access("/dev/net/tun", os.R_OK | os.W_OK)
