"""Runs a command as a made-up ordinary user. All changes stay in a mount namespace of its own.

python ordinary_user.py subordinate|single HOME COMMAND...
"""

import os
import stat
import sys
from pathlib import Path

from tmax_gym.host import linux

UID = 54321


def replace_file(path, text, folder):
    (copy := folder / Path(path).name).write_text(text)
    linux.mount(copy, path, flags=linux.MS_BIND)


def open_up(paths):
    """Python and the checkout may be below a folder that only root can enter."""
    handles = {path: os.open(path, os.O_PATH) for path in sorted(paths)}
    for path, handle in handles.items():
        if closed := [parent for parent in path.parents if not parent.stat().st_mode & 0o001]:
            linux.mount("tmpfs", closed[-1], "tmpfs", options="mode=755")
        if not path.exists():
            path.mkdir(parents=True)
            linux.mount(f"/proc/self/fd/{handle}", path, flags=linux.MS_BIND | linux.MS_REC)


def main(mode, home, *command):
    os.umask(0o022)
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
    home = Path(home)
    needed = (sys.prefix, sys.base_prefix, Path(__file__).parents[1], home)
    open_up({Path(path).resolve() for path in needed})
    (private := home / ".etc").mkdir(exist_ok=True)
    linux.mount("tmpfs", private, "tmpfs", options="mode=755")
    account = f"tester:x:{UID}:{UID}::{home}:/bin/sh\n"
    replace_file("/etc/passwd", Path("/etc/passwd").read_text() + account, private)
    for grants in ("/etc/subuid", "/etc/subgid"):
        replace_file(grants, "tester:2000000:65536\n" * (mode == "subordinate"), private)
    # Distributions leave this device open to all, but some test machines do not.
    os.mknod(private / "tun", stat.S_IFCHR, Path("/dev/net/tun").stat().st_rdev)
    (private / "tun").chmod(0o666)
    linux.mount(private / "tun", "/dev/net/tun", flags=linux.MS_BIND)
    os.chown(home, UID, UID)
    os.setgroups([])
    os.setgid(UID)
    os.setuid(UID)
    os.chdir(home)
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("TMAX", "XDG"))
    }
    env |= {"HOME": str(home), "USER": "tester", "LOGNAME": "tester", "TMPDIR": str(home)}
    os.execve(command[0], command, env | {"TMAX_GYM_TEST_HOME": str(home / ".cache/tmax-gym")})


if __name__ == "__main__":
    main(*sys.argv[1:])
