"""Tests a checkout on what most users have: systemd, cgroup v2, an older kernel, and no root.

    python benchmarks/cgroup_v2.py [--checkout DIR] [--user tester|root] [--kvm] [-- PYTEST_ARGS...]

Boots Debian 12 (Linux 6.1, x86-64) under qemu, with no network but tests/small_internet.py, and
runs the tests in a login session: as an ordinary user, then as root. A test with many cases runs
every fourth, unless ALL_CASES is set. Needs root, uidmap, mmdebstrap and qemu-system-x86. The first
run makes the guest's disk in /var/tmp/tmax-gym-guest, and no run changes it.
"""

import argparse
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

CACHE = Path("/var/tmp/tmax-gym-guest")
SHARED = CACHE / "shared"  # The guest has it at the same path, since the tools cannot be moved.
SUITES = ("conformance", "guards", "users", "limits", "cleanup", "grading", "tricks")
TESTS = [*(f"tests/test_{name}.py" for name in SUITES), "tests/network_cases.py"]
PACKAGES = "linux-image-cloud-amd64 systemd-sysv udev dbus dbus-user-session libpam-systemd uidmap"
PACKAGES += " python3 iproute2 procps gcc libc6-dev"
KVM = "-accel kvm -cpu host -smp 2"
# The guest's clock counts instructions, so no timeout depends on how slow or busy the host is.
EMULATION = "-accel tcg -cpu Nehalem -icount shift=0"
# With random addresses, the emulator would translate each program anew every time that it starts.
KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 loglevel=1 panic=-1 mitigations=off norandmaps"
SITE = "usr/local/lib/python3.11/dist-packages"
SERVICE = f"""[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
ExecStart=/bin/sh -c 'mount /dev/vdb {SHARED} && sh {SHARED}/run'
StandardOutput=tty
TTYPath=/dev/ttyS0
"""
SETUP = f"""useradd --create-home tester; mkdir -p {SHARED}
systemctl add-wants graphical.target tests.service; systemctl mask serial-getty@ttyS0.service
python3 -m compileall -qq -j0 /{SITE} || true"""
# The ids that tests/ordinary_user.py gives, so that the images can be built outside.
PREPARE = f"""usermod --uid 54321 --home {SHARED}/tester tester; groupmod --gid 54321 tester
echo tester:2000000:65536 | tee /etc/subuid >/etc/subgid
echo 127.0.0.1 localhost >/etc/hosts
"""
SESSION = """set -e; cd {shared}/checkout; id; uname -r; cat /proc/self/cgroup
export CI=true IS_A_REPEAT=1 ALL_CASES={all_cases} PYTHONPATH=$PWD/src
export TMAX_GYM_HOME={shared}/$USER/.cache/tmax-gym; export TMAX_GYM_TEST_HOME=$TMAX_GYM_HOME
python3 -m tmax_gym doctor --backend native | tee ~/findings; grep -q 'memory kernel' ~/findings
python3 -m pytest -v -p no:cacheprovider --tb=short --color=no {arguments}
"""
LOGIN = """export PYTHONPATH={shared}/checkout/src
python3 {shared}/checkout/tests/small_internet.py runuser --login {user} \\
    -c "sh {shared}/session" && echo "passed as {user}"
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, **options)


def make_disk(folder, disk, size):
    disk.unlink(missing_ok=True)
    run("mkfs.ext4", "-q", "-d", folder, disk, size, stdout=subprocess.DEVNULL)


def system_for(checkout):
    """A folder with the guest's disk, kernel and initrd."""
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], "hypothesis", "pytest", "pytest-timeout"]
    key = hashlib.sha256(repr((wanted, PACKAGES, SERVICE, SETUP)).encode()).hexdigest()[:8]
    if (system := CACHE / f"system-{key}").exists():
        return system
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        root, made = Path(folder, "root"), Path(folder, "made")
        run("mmdebstrap", "--variant=minbase", f"--include={PACKAGES}", "bookworm", root)
        pip = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python-version=3.11"]
        run(*pip, "--python-platform=x86_64-manylinux_2_36", "--target", root / SITE, *wanted)
        (root / "etc/systemd/system/tests.service").write_text(SERVICE)
        (root / "etc/resolv.conf").write_text("")
        run("chroot", root, "/bin/sh", "-ec", SETUP, env={"PATH": "/usr/sbin:/usr/bin"})
        made.mkdir()
        make_disk(root, made / "disk", "12G")
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(root / name, made)
        return made.rename(system)


def share(checkout, users, arguments):
    """A disk with the checkout, the tools and images that it would download, and what to run."""
    shutil.rmtree(copy := SHARED / "checkout", ignore_errors=True)
    shutil.copytree(checkout, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run(sys.executable, "-m", "compileall", "-qq", copy / "src/tmax_gym")
    script = PREPARE
    for user in users:
        (home := SHARED / user).mkdir(exist_ok=True)
        become = [sys.executable, copy / "tests/ordinary_user.py", "subordinate", home]
        pull = [
            sys.executable,
            "-m",
            "tmax_gym",
            "images",
            "pull",
            "hello-world",
            "--backend=native",
        ]
        env = {"PYTHONPATH": f"{copy}/src", "TMAX_GYM_HOME": f"{home}/.cache/tmax-gym"}
        run(*become * (user != "root"), *pull, env=os.environ | env | {"TMAX_GYM_SCRATCH": ""})
        script += LOGIN.format(shared=SHARED, user=user)
    choice = {
        "all_cases": "1" * bool(os.environ.get("ALL_CASES")),
        "arguments": shlex.join(arguments),
    }
    (SHARED / "session").write_text(SESSION.format(shared=SHARED, **choice))
    (SHARED / "run").write_text(script)
    make_disk(SHARED, disk := CACHE / "shared.ext4", "12G")
    return disk


def boot(system, shared, kvm):
    """Shows and yields the lines that the guest prints."""
    command = ["qemu-system-x86_64", "-m", "4G", *(KVM if kvm else EMULATION).split()]
    command += ["-nodefaults", "-nic", "none", "-display", "none", "-serial", "stdio", "-no-reboot"]
    command += ["-kernel", system / "vmlinuz", "-initrd", system / "initrd.img"]
    command += ["-append", KERNEL_OPTIONS]
    for disk in (system / "disk", shared):
        command += ["-drive", f"file={disk},format=raw,if=virtio,snapshot=on"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as guest:
        for line in guest.stdout:
            print(line, end="", flush=True)
            yield line.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--user", choices=["tester", "root"], help="only this one")
    parser.add_argument("--kvm", action="store_true", help="far faster than emulation, if it works")
    parser.add_argument("pytest", nargs="*", default=TESTS)
    options = parser.parse_args()
    users = [options.user] if options.user else ["tester", "root"]
    os.umask(0o022)
    SHARED.mkdir(parents=True, exist_ok=True)
    system = system_for(options.checkout)
    lines = set(boot(system, share(options.checkout, users, options.pytest), options.kvm))
    if failed := [user for user in users if f"passed as {user}" not in lines]:
        sys.exit(f"failed as {' and '.join(failed)}")


if __name__ == "__main__":
    main()
