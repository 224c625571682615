"""Joins a Ray cluster, or starts a local one that stays on loopback and calls nobody."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tmax_gym.errors import SandboxError
from tmax_gym.host import paths

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # Or it would report that reporting is off.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Ray's default of 15 would pass to the sandboxes, which a busy trainer would then starve.
_PRIORITY = {"RAY_worker_niceness": "0"}
# It would start a Python for each CPU, which has not our variables and so is never used.
_NO_IDLE_WORKERS = {"RAY_prestart_worker_first_driver": "0", "RAY_enable_worker_prestart": "0"}
# An actor's hundreds of threads take calls in turn, and each would hoard memory that it frees.
_NO_HOARDS = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=2"}
# Ray has read these from variables at its import. The first leaves loopback. With the second, under
# `uv run`, it copies the working folder, and installs the project anew from that.
_FOR_CLUSTERS = {
    name: getattr(ray_constants, name)
    for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
}
_SETTINGS = {"logging_level": logging.ERROR}


def connect(address: str | None = None, **local_settings: Any) -> bool:
    """Returns False if this process was connected already.

    With no address it is RAY_ADDRESS's cluster, or else a new one, made with `local_settings`.
    """
    if ray.is_initialized():
        return False
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    for name, as_imported in _FOR_CLUSTERS.items():
        setattr(ray_constants, name, as_imported and address != "local")
    if address != "local":
        try:
            ray.init(address, **_SETTINGS)  # type: ignore[arg-type]
        except (ConnectionError, ValueError, RuntimeError) as error:  # The last: other versions.
            raise SandboxError(f"cannot join the Ray cluster at {address}: {error}") from None
        return True
    theirs = local_settings.pop("runtime_env", None) or {}
    quiet = quiet_variables()
    # Workers get the real HOME back, and so must be told where Ray has put its token.
    token = os.environ.get("RAY_AUTH_TOKEN_PATH") or f"{quiet['HOME']}/.ray/auth_token"
    variables = {"HOME": str(Path.home()), "RAY_AUTH_TOKEN_PATH": token}
    with _variables(quiet | _PRIORITY | _NO_IDLE_WORKERS):
        try:
            ray.init(
                address,
                runtime_env=theirs | {"env_vars": variables | theirs.get("env_vars", {})},
                **{"include_dashboard": False, **_SETTINGS, **local_settings},
            )
        except Exception as error:  # It raises a bare one if a busy machine is too slow.
            raise SandboxError(f"cannot start a local Ray: {error}") from error
    return True


def actor_on(node_id: str, actor: type, **options: Any) -> Any:
    """The class, ready for `.remote()`, as every actor of ours runs on any cluster."""
    return ray.remote(actor).options(
        num_cpus=0,  # Sandboxes mostly wait, and use what a trainer leaves idle.
        scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
        runtime_env={"env_vars": _PRIORITY | _NO_HOARDS},
        # Ray would keep the last 100,000 calls for its dashboard, in place of a trainer's own.
        enable_task_events=False,
        **options,
    )


def outlast_sandboxes() -> None:
    """In an actor. Ray makes its workers the first that the kernel kills for memory, and a keeper
    and each sandbox's PID 1 would inherit that. An agent's processes must go before them all.
    """
    with suppress(OSError):
        raylets = Path(f"/proc/{os.getppid()}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(raylets)


def quiet_variables() -> dict[str, str]:
    """For Ray's own processes. Without this file in HOME, they ask three clouds where they are."""
    (home := paths.home() / "ray").mkdir(exist_ok=True)
    if not (config := home / "ray_bootstrap_config.yaml").exists():
        config.write_text("{}")
    return _QUIET | {"HOME": str(home)}


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
