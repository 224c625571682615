"""Other ways to run a task, each behind `reset`, `step`, `grade` and `close`.

All get the same image and limits, and no network. Each is used in its quickest way.
"""

import asyncio
import io
import os
import secrets
import shutil
import subprocess
import tarfile
from unittest import mock

import docker
import gymnasium as gym

import tmax_gym
from tmax_gym.sandbox.backends import get_backend

_GRADE = (
    "mkdir -p /logs/verifier; bash /tests/test.sh >/dev/null 2>&1; cat /logs/verifier/reward.txt"
)


def image_of(task):
    return get_backend("docker").images.ensure(task.environment.main.image, task.id)


class Ours:
    def __init__(self, task, folder, backend="native", network="none"):
        (env_id,) = tmax_gym.register_tasks(task.folder)
        self.env = gym.make(env_id, backend=backend, network=network, max_steps=None)
        self.reset, self.backend = self.env.reset, backend

    def step(self, command):
        return self.env.step(command)[0]

    def grade(self):
        return self.env.step(tmax_gym.SUBMIT)[1]

    def close(self):
        self.env.close()
        get_backend(self.backend).close()  # Waits for removals that would otherwise go unmeasured.


class DockerExec:
    """A container per episode, and an exec per step."""

    def __init__(self, task, folder):
        self.client, self.container = docker.from_env(), None
        self.image, self.limits = image_of(task).key, task.environment.main.limits
        self.workdir = task.environment.workdir
        with tarfile.open(fileobj=(tests := io.BytesIO()), mode="w") as archive:
            archive.add(task.folder / "tests", "tests")
        self.tests = tests.getvalue()

    def reset(self):
        self.close()
        self.container = self.client.containers.run(
            self.image,
            ["sleep", "infinity"],
            detach=True,
            network_mode="none",
            working_dir=self.workdir,
            mem_limit=f"{self.limits.memory_mb}m",
            nano_cpus=int((self.limits.cpus or 0) * 1e9),
            pids_limit=self.limits.processes,
        )

    def step(self, command):
        return self.container.exec_run(["bash", "-c", command]).output.decode()

    def grade(self):
        self.container.put_archive("/", self.tests)
        return float(self.step(_GRADE))

    def close(self):
        if self.container:
            self.container.remove(force=True)
            self.container = None


class Nitrobox:
    """It sets limits only through cgroup v2, so on v1 it does less work than the others."""

    def __init__(self, task, folder):
        from nitrobox import SandboxConfig

        image, limits = image_of(task), task.environment.main.limits
        if not (root := folder / "root").exists():
            root.mkdir()
            container = docker.from_env().containers.create(image.key, ["true"])
            subprocess.run(
                f"docker export {container.id} | tar -x", shell=True, cwd=root, check=True
            )
            container.remove()
        has_limits = os.access("/sys/fs/cgroup/cgroup.controllers", os.R_OK)
        self.config = SandboxConfig(
            image=str(root),
            working_dir=task.environment.workdir or image.workdir,
            environment=dict(image.env),
            net_isolate=True,
            env_base_dir=str(folder / "sandboxes"),
            memory_max=f"{limits.memory_mb}m" if has_limits else None,
            pids_max=str(limits.processes) if has_limits else None,
        )
        self.tests, self.box = task.folder / "tests", None

    def reset(self):
        from nitrobox import Sandbox

        if self.box:
            return self.box.reset()
        # It would ask a registry about the folder's name.
        with mock.patch("nitrobox.rootfs.get_image_config", return_value=None):
            self.box = Sandbox(self.config, secrets.token_hex(4))

    def step(self, command):
        return self.box.run(command)[0]

    def grade(self):
        shutil.copytree(self.tests, self.box.rootfs / "tests", dirs_exist_ok=True)
        return float(self.step(_GRADE))

    def close(self):
        if self.box:
            self.box.delete()
            self.box = None


class Harbor:
    """With a prebuilt image, and `init: true`, without which each stop takes ten seconds more."""

    def __init__(self, task, folder):
        os.environ |= {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        from harbor.models.task.task import Task

        changes = {"docker_image": image_of(task).key}
        self.config = Task(task.folder).config.environment.model_copy(update=changes)
        self.task, self.environment = task, None
        self.run = asyncio.new_event_loop().run_until_complete
        self.folder = folder / secrets.token_hex(4)
        self.folder.mkdir()
        self.changes = self.folder / "changes.yaml"
        self.changes.write_text("services: {main: {init: true, network_mode: none}}")

    def reset(self):
        from harbor.environments.docker.docker import DockerEnvironment
        from harbor.models.trial.paths import TrialPaths

        self.close()
        self.environment = DockerEnvironment(
            environment_dir=self.task.folder / "environment",
            environment_name=self.task.id,
            session_id=f"benchmark-{secrets.token_hex(4)}",
            trial_paths=TrialPaths(self.folder),
            task_env_config=self.config,
            extra_docker_compose=[self.changes],
        )
        self.run(self.environment.start(force_build=False))

    def step(self, command):
        return self.run(self.environment.exec(command)).stdout or ""

    def grade(self):
        self.run(self.environment.upload_dir(self.task.folder / "tests", "/tests"))
        return float(self.step(_GRADE))

    def close(self):
        if environment := self.environment:
            self.environment = None
            self.run(environment.stop(delete=False))
