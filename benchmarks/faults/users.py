"""Root and an ordinary user on one machine, at the same time."""

import sys
from functools import partial

from machine import PAID, expect, shell
from support import CHECKOUT


def two_users(machine, home, scratch=""):
    """`home` is their own, root's, or their own on a disk that cannot hold images."""
    (theirs := machine.work / "user").mkdir()
    for folder in (machine.folder, machine.work):
        folder.chmod(0o755)
    variables = {"TMAX_GYM_HOME": machine.folder / "home"}
    if home != "root's":
        # A home has its tools by its path. This lends them, so that none need be installed.
        (tools,) = (machine.folder / "home").glob("tools-*/")
        variables = {"PATH": f"{tools}/bin:/usr/bin:/bin"}
    if scratch:
        (shared := machine.work / "scratch").mkdir()
        shared.chmod(int(scratch, 8))
        variables["TMAX_GYM_SCRATCH"] = machine.variables["TMAX_GYM_SCRATCH"] = str(shared)
    if home == "on tmpfs":
        shell(f"mount -t tmpfs -o size=50m none {theirs}")
    (machine.work / "tmp").mkdir()
    shell(f"chmod 1777 {machine.work}/tmp; mount --bind {machine.work}/tmp /var/tmp")
    user = [sys.executable, CHECKOUT / "tests/ordinary_user.py", "subordinate", theirs]
    user += ["/usr/bin/env", *(f"{name}={value}" for name, value in variables.items())]
    folder = machine.task(steps="RUN : >/made", check="[ -e /made ]")
    try:
        first = machine.player(folder)
        expect(first.send().answer(), PAID)
        first.send("read -t 8 -u 9 9<> <(:); : >/done")
        said = machine.play(folder, prefix=user)
        removal = machine.images("remove", "--all", prefix=user).result()
        expect(first.answer(), PAID)
        expect(first.send().answer(), PAID)
    finally:
        shell(f"umount -l {theirs}" if home == "on tmpfs" else "true")
        shell("umount -l /var/tmp")
    if scratch == "755":
        return expect(said, "SandboxError", "permission denied", "TMAX_GYM_SCRATCH")
    expect(removal, "removed 2")
    return f"{expect(said, PAID)} for both, and neither can remove the other's images"


CASES = {
    "two users, homes of their own": partial(two_users, home="own"),
    "two users, default scratch folders": partial(two_users, home="on tmpfs"),
    "two users, one home": partial(two_users, home="root's"),
    "two users, one scratch folder": partial(two_users, home="own", scratch="1777"),
    "two users, one scratch folder that is root's": partial(two_users, home="own", scratch="755"),
}
