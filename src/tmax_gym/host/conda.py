"""Installs conda-forge packages into a folder, without conda and without root."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tmax_gym.errors import SandboxError
from tmax_gym.host import linux
from tmax_gym.host.launcher import python_command


def install(specs: Sequence[str], folder: Path, glibc: str, run_from: str = "") -> None:
    """Install `specs` and their dependencies. They will run on `glibc`, from `run_from`."""
    channel = os.environ.get("TMAX_GYM_CONDA_CHANNEL") or "conda-forge"
    cache = folder.with_name(f"{folder.name}.downloads")  # Many times the size of what is kept.
    # In a process of its own: Ctrl-C can end it, and rattler's threads and memory go with it.
    command = python_command(__name__, channel, str(cache), str(folder), glibc, run_from, *specs)
    shutil.rmtree(cache, ignore_errors=True)  # That of an install which was killed.
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
        )
    finally:
        shutil.rmtree(cache, ignore_errors=True)
    if result.returncode:
        why = result.stdout.strip() if result.returncode > 0 else "the installer was killed"
        raise SandboxError(
            f"cannot install {', '.join(specs)} from {channel}: {why}\n"
            "Set TMAX_GYM_CONDA_CHANNEL to a mirror, or see docs/machines.md for offline use."
        )


def main(channel: str, cache: str, folder: str, glibc: str, run_from: str, *specs: str) -> None:
    import asyncio

    import rattler

    # Stated, not detected: a home is shared by a cluster's machines, and an image has its own libc.
    def system(name: str, version: str = "0") -> rattler.GenericVirtualPackage:
        return rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )

    async def solve_and_install() -> None:
        records = await rattler.solve(
            [channel],
            specs,
            gateway=rattler.Gateway(cache_dir=Path(cache, "index")),
            virtual_packages=[system("__glibc", glibc), system("__linux", "5"), system("__unix")],
        )
        await rattler.install(
            records,
            folder,
            cache_dir=Path(cache, "packages"),
            show_progress=sys.stderr.isatty(),
            execute_link_scripts=False,
            alternative_target_prefix=run_from or None,
        )

    linux.die_with_parent()
    try:
        asyncio.run(solve_and_install())
    except BaseException as error:  # rattler's errors have no common base class.
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
