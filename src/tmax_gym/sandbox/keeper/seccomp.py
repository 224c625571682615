"""A system call filter at least as strict as Docker's default.

It starts from the list that comes with buildah, and takes away what only that list allows.
"""

import errno
import json
import platform
from pathlib import Path
from typing import Any

_REFUSED_BY_DOCKER = """
    add_key bpf fanotify_init fsconfig fsmount fsopen fspick get_mempolicy io_uring_enter
    io_uring_register io_uring_setup keyctl mbind mount mount_setattr move_mount open_tree
    open_tree_attr perf_event_open pidfd_getfd pivot_root reboot request_key set_mempolicy
    setdomainname sethostname setns settimeofday signal syslog umount umount2 unshare userfaultfd
""".split()  # noqa: SIM905
_DECIDED_HERE = {"clone", "clone3", "ptrace", "socket"}
_NEW_NAMESPACE_FLAGS = 0x7E020000
_AF_ALG = 38  # Docker refuses it and AF_VSOCK. No family after them is of use in a sandbox.
_PID_BITS, _PTRACE_TRACEME = 22, 0
_ARCHITECTURES = {
    "x86_64": ("amd64", ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"]),
    "aarch64": ("arm64", ["SCMP_ARCH_AARCH64", "SCMP_ARCH_ARM"]),
}


def seccomp_settings(base_profile: Path) -> dict[str, Any]:
    """The `linux.seccomp` part of an OCI config."""
    architecture, instruction_sets = _ARCHITECTURES[platform.machine()]
    rules = [{"names": _REFUSED_BY_DOCKER, "action": "SCMP_ACT_ERRNO", "errnoRet": errno.EPERM}]
    for rule in json.loads(base_profile.read_bytes())["syscalls"]:
        needs = rule.get("includes") or {}
        names = sorted(set(rule["names"]) - {*_REFUSED_BY_DOCKER, *_DECIDED_HERE})
        applies = architecture in (needs.get("arches") or [architecture])
        granted = set(needs.get("caps") or ()) <= {"CAP_SYS_CHROOT"}
        if names and applies and granted and rule["action"] == "SCMP_ACT_ALLOW":
            rules.append({"names": names, "action": rule["action"], "args": rule.get("args") or []})
    rules += [
        _allow("clone", 0, "MASKED_EQ", _NEW_NAMESPACE_FLAGS),
        _allow("socket", 0, "LT", _AF_ALG),
        # A debugger could kill PID 1 in a way that looks like a fault of the machine. "Not 1" would
        # let 2**32 + 1 through, which the kernel reads as 1, so ask for one of the other bits.
        *(_allow("ptrace", 1, "MASKED_EQ", 1 << bit, 1 << bit) for bit in range(1, _PID_BITS)),
        _allow("ptrace", 0, "EQ", _PTRACE_TRACEME),
    ]
    # ENOSYS makes libc fall back from new calls, such as clone3, whose flags we cannot see.
    return {
        "defaultAction": "SCMP_ACT_ERRNO",
        "defaultErrnoRet": errno.ENOSYS,
        "architectures": instruction_sets,
        "syscalls": rules,
    }


def _allow(name: str, index: int, test: str, value: int, masked: int = 0) -> dict[str, Any]:
    condition = {"index": index, "op": f"SCMP_CMP_{test}", "value": value, "valueTwo": masked}
    return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [condition]}
