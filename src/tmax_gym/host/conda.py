"""Installs conda-forge packages into a folder, without conda and without root."""

import asyncio
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tmax_gym.errors import SandboxError
from tmax_gym.host import paths


def install(specs: Sequence[str], folder: Path, run_from: str | None = None) -> None:
    """Install `specs` and their dependencies. `run_from` is where `folder` will be seen later."""
    channel = os.environ.get("TMAX_GYM_CONDA_CHANNEL") or "conda-forge"
    try:
        # In a thread, since the caller (a notebook, say) may have an event loop running.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(asyncio.run, _install(channel, specs, folder, run_from)).result()
    except Exception as error:  # rattler's errors have no common base class.
        raise SandboxError(
            f"cannot install {', '.join(specs)} from {channel}: {error}\n"
            "Set TMAX_GYM_CONDA_CHANNEL to a mirror, or see docs/machines.md for offline use."
        ) from error


async def _install(channel: str, specs: Sequence[str], folder: Path, run_from: str | None) -> None:
    import rattler

    cache = paths.home() / "downloads"
    records = await rattler.solve(
        [channel],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        folder,
        cache_dir=cache / "packages",
        show_progress=sys.stderr.isatty(),
        execute_link_scripts=False,
        alternative_target_prefix=run_from,
    )
