"""The OCI configs of a sandbox's main process, and of a process that joins it."""

import os
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tmax_gym.host.ids import current_map
from tmax_gym.sandbox.keeper.accounts import Account
from tmax_gym.sandbox.keeper.rootfs import PINNED_FOLDERS
from tmax_gym.sandbox.protocol import (
    CAPABILITIES,
    DEFAULT_PATH,
    KEEPER_CAPABILITIES,
    TERMINAL_COLUMNS,
    TERMINAL_ROWS,
    Process,
    SandboxSpec,
)

Config = dict[str, Any]
# (Our file or folder, or None for a tmpfs; its place in the sandbox; whether it is read-only.)
Attachment = tuple[Path | None, str, bool]

# The kernel lets no process look into one that has a capability which it lacks, so this harmless
# one closes /proc/<pid>/root, /proc/<pid>/fd and ptrace to the agent.
_SHIELD = "CAP_LEASE"
_MASKED = [
    *("/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys"),
    *("/proc/latency_stats", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list"),
    *("/proc/timer_stats", "/sys/devices/virtual/powercap", "/sys/firmware"),
    *map(str, Path("/sys/devices/system/cpu").glob("cpu*/thermal_throttle")),
]
_MASKED = [path for path in _MASKED if os.path.lexists(path)]  # crun is slow to find that out.
_READ_ONLY = ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"]
_HAS_IPV6 = Path("/proc/sys/net/ipv6").exists()  # Slow among many network namespaces.
_INERT = ["nosuid", "noexec", "nodev"]


def process_settings(
    process: Process, account: Account, spec: SandboxSpec, shielded: bool
) -> Config:
    shield = [_SHIELD] * shielded
    asked = spec.host_access.capabilities
    everything = spec.host_access.privileged or "ALL" in asked
    added = [name for name in KEEPER_CAPABILITIES if everything or name in asked]
    granted = [f"CAP_{name}" for name in (*CAPABILITIES, *added)]
    held = shield + granted * (account.uid == 0)
    env = {"PATH": DEFAULT_PATH, "HOME": account.home, "HOSTNAME": spec.hostname, **process.env}
    open_files = min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 20)
    core_size, file_size = (
        resource.getrlimit(kind)[1] % 2**64  # -1 means no limit.
        for kind in (resource.RLIMIT_CORE, resource.RLIMIT_FSIZE)
    )
    # Disk use is sampled, and one fallocate() could take the whole disk between two samples.
    file_size = min(file_size, spec.limits.disk_mb << 20)
    return {
        "args": list(process.argv),
        "cwd": process.cwd,
        "env": [f"{name}={value}" for name, value in env.items()],
        "user": {"uid": account.uid, "gid": account.gid, "additionalGids": account.groups},
        "capabilities": {
            "bounding": shield + granted,
            "effective": held,
            "permitted": held,
            "inheritable": shield,
            "ambient": shield,
        },
        "rlimits": [
            {"type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files},
            {"type": "RLIMIT_CORE", "soft": 0, "hard": core_size},
            {"type": "RLIMIT_FSIZE", "soft": file_size, "hard": file_size},
        ],
    }


def main_config(
    process: Config,
    spec: SandboxSpec,
    root: Path,
    views: Mapping[str, Path],
    volumes: Sequence[Attachment],
    rootless: bool,
    network_of: int | None,
) -> Config:
    """`views` are host folders to show read-only, by their place in the sandbox."""
    # Open to all, so that /dev/stdout still works after `su`.
    terminals = ["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0666"]
    mounts = [
        _mount("/proc", "proc", _INERT),
        _mount("/dev", "tmpfs", ["nosuid", "strictatime", "mode=755", "size=64m"]),
        _mount("/dev/pts", "devpts", [*terminals, "max=256"]),
        _mount("/dev/shm", "tmpfs", [*_INERT, "mode=1777", f"size={spec.shared_memory_mb}m"]),
        _mount("/dev/mqueue", "mqueue", _INERT),
        _mount("/sys", "sysfs", [*_INERT, "ro"]),
    ]
    if any(place.startswith("/sys/fs/cgroup/") for place in views):
        mounts.append(_mount("/sys/fs/cgroup", "tmpfs", [*_INERT, "mode=755", "size=16k"]))
    mounts += [_bind(place, folder, "ro", *_INERT) for place, folder in views.items()]
    mounts += [_bind(place, root / place[1:]) for place in PINNED_FOLDERS]
    mounts += map(_attached, volumes)
    kinds = ["pid", "network", "ipc", "uts", "mount", "cgroup", *["user"] * rootless]
    linux: Config = {
        "namespaces": [{"type": kind} for kind in kinds],
        "maskedPaths": _MASKED,
        "readonlyPaths": _READ_ONLY,
        "sysctl": {
            "net.ipv4.ip_unprivileged_port_start": "0",
            "net.ipv4.ping_group_range": "0 0",
        },
    }
    if _HAS_IPV6:  # For eth0 only: loopback keeps its ::1.
        linux["sysctl"]["net.ipv6.conf.default.disable_ipv6"] = "1"
    if network_of:  # Only the user namespace that owns a network has any rights in it.
        shared = _namespaces_of(network_of, ["network", *["user"] * rootless])
        own = [entry for entry in linux["namespaces"] if entry["type"] not in ("network", "user")]
        linux |= {"namespaces": own + shared, "sysctl": {}}
    elif rootless:
        # The same ids in a namespace of its own, because the kernel counts processes, inotify
        # watches and the like per user namespace.
        linux["uidMappings"], linux["gidMappings"] = (
            [{"containerID": start, "hostID": start, "size": size} for start, _, size in ranges]
            for ranges in (current_map("uid"), current_map("gid"))
        )
    size = {"height": TERMINAL_ROWS, "width": TERMINAL_COLUMNS}
    on_terminal = process | {"terminal": True, "consoleSize": size}
    return _config(on_terminal, root, mounts, linux) | {"hostname": spec.hostname}


def joining_config(
    process: Config, root: Path, main: int, private: Sequence[Attachment], rootless: bool
) -> Config:
    """Everything is shared with the process `main`, but the mounts: `root` holds a copy of them."""
    joined = _namespaces_of(main, ["pid", "network", "ipc", "uts", "cgroup", *["user"] * rootless])
    mounts = list(map(_attached, private))
    return _config(process, root, mounts, {"namespaces": [*joined, {"type": "mount"}]})


def _namespaces_of(pid: int, kinds: list[str]) -> list[Config]:
    """Without those that we are in already, which we may lack the right to join."""
    paths = {kind: Path(f"/proc/{pid}/ns/{kind.removesuffix('work')}") for kind in kinds}
    return [
        {"type": kind, "path": str(path)}
        for kind, path in paths.items()
        if not path.samefile(f"/proc/thread-self/ns/{path.name}")
    ]


def _config(process: Config, root: Path, mounts: list[Config], linux: Config) -> Config:
    return {
        "ociVersion": "1.0.2",
        "process": process,
        "root": {"path": str(root)},
        "mounts": mounts,
        "linux": linux,
    }


def _attached(attachment: Attachment) -> Config:
    source, place, read_only = attachment
    options = ["nodev", *["ro"] * read_only]
    return _bind(place, source, *options) if source else _mount(place, "tmpfs", options)


def _mount(place: str, kind: str, options: list[str]) -> Config:
    return {"destination": place, "type": kind, "source": kind, "options": options}


def _bind(place: str, folder: Path, *options: str) -> Config:
    return _mount(place, "bind", ["bind", *options]) | {"source": str(folder)}
