"""Times step and reset beside the Docker way: a container per episode, and an exec per step.

    python benchmarks/against_docker.py [TASK_FOLDER]

Needs a Docker engine (DOCKER_HOST is honoured). Both sides use the task's image and limits.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import docker
import gymnasium as gym

import tmax_gym
from tmax_gym.host.tools import find_tools
from tmax_gym.images.buildah import Buildah
from tmax_gym.images.store import ImageStore
from tmax_gym.sandbox.backends import get_backend

EPISODES, STEPS = 200, 200
COMMANDS = {
    "step: echo hi": "echo hi",
    "step: ls /usr": "ls /usr",
    "step: 2 kB heredoc": "cat >/tmp/f <<'END'\n" + "print('some line of code')\n" * 75 + "END",
}


class DockerWay:
    def __init__(self, task):
        self.client, self.limits, self.container = docker.from_env(), task.limits, None
        store = ImageStore()
        self.image = store.records.get(get_backend().prepare(task).key).tags[0]
        with tempfile.TemporaryDirectory() as folder:
            with Buildah.session(store.folder, find_tools()) as buildah:
                buildah.save(self.image, archive := Path(folder, "image.tar"))
            with archive.open("rb") as file:
                self.client.images.load(file)

    def reset(self):
        self.close()
        self.container = self.client.containers.run(
            self.image,
            ["sleep", "infinity"],
            detach=True,
            network_mode="none",
            mem_limit=f"{self.limits.memory_mb}m",
            nano_cpus=int((self.limits.cpus or 0) * 1e9),
            pids_limit=self.limits.processes,
        )

    def step(self, command):
        return [self.container.exec_run(["bash", "-c", command]).output.decode()]

    def close(self):
        if self.container:
            self.container.remove(force=True)
            self.container = None


def timed(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - started) * 1000


def measure(env):
    env.reset()
    assert env.step("echo hi")[0] == "hi\n"
    time.sleep(1)
    results = {
        name: statistics.median(timed(env.step, command) for _ in range(STEPS))
        for name, command in COMMANDS.items()
    }

    def back_to_back():
        for _ in range(EPISODES):
            env.reset()
        env.close()
        get_backend().close()  # Waits for the removals that would otherwise go on unmeasured.

    def after_a_second():
        time.sleep(1)
        return timed(env.reset)

    results["reset after 1 s"] = statistics.median(after_a_second() for _ in range(10))
    results["reset, back to back"] = timed(back_to_back) / EPISODES
    return results


def main():
    (env_id,) = tmax_gym.register_tasks(sys.argv[1]) if sys.argv[1:] else ["tmax/hello-world"]
    offline, online = (gym.make(env_id, max_steps=None, network=n) for n in ("none", "public"))
    docker_way = DockerWay(offline.unwrapped.task)
    try:
        theirs, ours, with_network = map(measure, (docker_way, offline, online))
    finally:
        docker_way.close()
        docker_way.client.images.remove(docker_way.image)
    print(f"{'ms':22}{'Docker':>9}{'tmax-gym':>10}{'ratio':>8}{'with network':>14}")
    for name, ms in ours.items():
        ratio = theirs[name] / ms
        print(f"{name:22}{theirs[name]:9.1f}{ms:10.2f}{ratio:7.0f}x{with_network[name]:14.2f}")


if __name__ == "__main__":
    main()
