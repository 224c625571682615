"""Asks systemd for a cgroup v2 subtree of our own, where it is the one that hands them out."""

import os
import shutil
import subprocess
from pathlib import Path

# A cgroup that holds processes cannot give limits to its children, so step down into a leaf.
_STEP_DOWN = """leaf=/sys/fs/cgroup$(sed -n 's/^0:://p' /proc/self/cgroup)/keeper
mkdir "$leaf" && echo 0 >"$leaf/cgroup.procs"; exec "$@" """


def in_delegated_cgroup(command: list[str]) -> list[str]:
    """Wrap `command` so that it starts in such a subtree, or return it as it is."""
    unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    # A scope would take the sandboxes out of the batch job's own limits and accounting.
    in_batch_job = "SLURM_JOB_ID" in os.environ or "PBS_JOBID" in os.environ
    if not unified or in_batch_job or not shutil.which("systemd-run"):
        return command
    scope = ["systemd-run", *["--user"] * (os.geteuid() != 0), "--scope", "--quiet", "--collect"]
    scope += ["--description=tmax-gym sandboxes", "--property=Delegate=yes"]
    if subprocess.run([*scope, "true"], stdin=subprocess.DEVNULL, capture_output=True).returncode:
        return command
    return [*scope, "/bin/sh", "-c", _STEP_DOWN, "sh", *command]
