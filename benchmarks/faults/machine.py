"""What the faults are injected into, and the user who meets them."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import docker
import psutil
from registry import Registry
from support import wait_until
from task_sets import task, write

from tmax_gym.host import linux

# Plays one episode for each line of input. The env stays, as a trainer's would.
PLAYER = """import sys, gymnasium, tmax_gym
env = gymnasium.make(tmax_gym.register_tasks(sys.argv[1])[0], backend=sys.argv[2])
for command in sys.stdin:
    try:
        env.reset()
        ending = env.step(command)
        print("reward", (ending if ending[2] else env.step(tmax_gym.SUBMIT))[1], flush=True)
    except tmax_gym.errors.TmaxGymError as error:
        print(type(error).__name__ + ":", *str(error).split(), flush=True)"""
SOLVE, PAID = ": >/done", "reward 1.0"


class Process(subprocess.Popen):
    def __init__(self, command, variables):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        super().__init__([*map(str, command)], env=os.environ | variables, text=True, **pipes)

    def send(self, command=SOLVE):
        print(command, file=self.stdin, flush=True)
        return self

    def answer(self):
        return self.stdout.readline().strip() or self.result()

    def result(self):
        """All that it says but for progress, once it has ended."""
        said = self.communicate(timeout=300)[0]
        self._log.seek(0)
        said = said + self._log.read() * bool(self.returncode)
        assert "Traceback" not in said, said[-700:]
        lines = (line for line in said.splitlines() if not line.endswith(("(once)", " s)")))
        return " ".join(line for line in lines if not line.startswith("tmax-gym:   "))


class Machine(ExitStack):
    def __init__(self, folder, with_docker):
        super().__init__()
        self.folder, self.variables, self.dockerd, self._case = folder, {}, None, self
        self._way_out = []
        linux.unshare(linux.CLONE_NEWNS)
        linux.mount("", "/", flags=linux.MS_REC | linux.MS_SLAVE)
        folder.mkdir(exist_ok=True)
        os.environ["TMAX_GYM_HOME"] = f"{folder}/home"
        os.environ["DOCKER_HOST"] = f"unix://{folder}/socket"
        for name in ("TMAX_GYM_SCRATCH", "TMAX_GYM_IMAGE_BUDGET", "DOCKER_TLS_VERIFY"):
            os.environ.pop(name, None)
        self._online = self.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        self.callback(self._end_shims)
        self.callback(self.stop_engine)
        for self.backend in ["native", *["docker"] * with_docker]:
            if self.backend == "docker":
                self.start_engine()
            expect(self.cli("demo", "--json", "--backend", self.backend), '"reward": 1')
        self.stop_engine()
        linux.unshare(linux.CLONE_NEWNET)
        shell("ip link set lo up")

    @contextmanager
    def fresh(self, backend, online):
        """With an empty store of the native backend's."""
        self.backend, self.work = backend, self.folder / "case"
        shutil.rmtree(self.work, ignore_errors=True)
        self.work.mkdir()
        self.variables = {"TMAX_GYM_SCRATCH": str(self.work)}
        self._way_out = ["nsenter", f"--net=/proc/{self._online.pid}/ns/net"] * online
        with ExitStack() as self._case, Registry() as self.registry:
            self._case.callback(shutil.rmtree, self.work, ignore_errors=True)
            if backend == "docker":
                self.start_engine()
            yield

    def start(self, *command, **variables):
        process = Process([*self._way_out, *command], self.variables | variables)
        self._case.callback(lambda: process.kill() or process.wait())
        return process

    def start_cli(self, *arguments, prefix=(), **variables):
        return self.start(*prefix, sys.executable, "-m", "tmax_gym", *arguments, **variables)

    def cli(self, *arguments, **options):
        return self.start_cli(*arguments, **options).result()

    def images(self, *arguments, **options):
        return self.start_cli("images", *arguments, "--backend", self.backend, **options)

    def player(self, folder, prefix=(), **variables):
        return self.start(*prefix, sys.executable, "-c", PLAYER, folder, self.backend, **variables)

    def play(self, folder, command=SOLVE, **options):
        return self.player(folder, **options).send(command).result()

    def image(self, megabytes=0):
        return f"{self.registry.address}/image:{megabytes}mb-{secrets.token_hex(4)}"

    def task(self, image=None, steps=None, check="true", settings="", name=None):
        """It pays if the agent has made /done, and `check` finds the image whole."""
        toml = f'[environment]\nnetwork_mode = "no-network"\n{settings}\n'
        test = f"{check} && [ -e /done ]; echo $((!$?)) >/logs/verifier/reward.txt"
        files = {"tests__test_sh": test, "solution__solve_sh": SOLVE}
        if steps is None:
            toml += f'docker_image = "{image or self.image()}"\n'
        else:
            # An engine without a bridge runs the steps of no other base.
            base = image or ("tmax-gym-starter" if self.backend == "docker" else self.image())
            start = f'FROM {base}\nSHELL ["/bin/bash", "-c"]\nENV ID={secrets.token_hex(4)}\n'
            files["environment__Dockerfile"] = start + steps
        name = name or f"t{secrets.token_hex(4)}"
        return write(self.work / "tasks", task(name, task_toml=toml, **files)) / name

    @contextmanager
    def disk(self, megabytes, options=""):
        """An ext4 of that size, with nothing kept back for root."""
        (place := self.work / "disk").mkdir()
        shell(f"truncate -s {megabytes}M {place}.img; mkfs.ext4 -qm0 {options} {place}.img")
        shell(f"mount -o loop {place}.img {place}")
        try:
            yield place
        finally:
            shell(f"umount -l {place}")

    def start_engine(self, *options, data=None):
        if self.dockerd and self.dockerd.poll() is None:
            return
        folder = self.folder
        (folder / "daemon.json").write_text("{}")
        command = ["dockerd", f"--config-file={folder}/daemon.json", f"-Hunix://{folder}/socket"]
        command += [f"--data-root={data or folder / 'docker'}", f"--exec-root={folder}/exec"]
        command += [f"--pidfile={folder}/pid", "--shutdown-timeout=2", *options]
        command += ["--iptables=false", "--bridge=none", "--ip-forward=false"]
        (folder / "pid").unlink(missing_ok=True)
        with (folder / "docker.log").open("w") as log:
            self.dockerd = subprocess.Popen(command, stdout=log, stderr=log)

        def answers():
            assert self.dockerd.poll() is None, (folder / "docker.log").read_text()[-500:]
            with suppress(docker.errors.DockerException):
                self.client = docker.from_env()
                return True

        wait_until(answers, 180)

    def _end_shims(self):
        """Those that our engine left when it was killed."""
        for process in psutil.process_iter(["cmdline"]):
            if f"{self.folder}/exec/containerd/containerd.sock" in (process.info["cmdline"] or ()):
                with suppress(psutil.Error):
                    for each in (*process.children(recursive=True), process):
                        each.kill()

    def stop_engine(self, kill=False):
        if dockerd := self.dockerd:
            helpers = psutil.Process(dockerd.pid).children() if dockerd.poll() is None else []
            (dockerd.kill if kill else dockerd.terminate)()
            dockerd.wait()
            psutil.wait_procs(helpers, 5)
            self.dockerd = None


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


@contextmanager
def filled(disk, but=0):
    """Another program takes all of the disk but that many bytes."""
    with (other := disk / "other").open("wb", 0) as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, max(1, shutil.disk_usage(disk).free - but - (1 << 20)))
        file.seek(0, os.SEEK_END)
        while shutil.disk_usage(disk).free > but:
            file.write(bytes(1024))
    try:
        yield
    finally:
        other.unlink()


def expect(seen, *words):
    assert all(word.lower() in seen.lower() for word in words), seen
    return seen


def recovers(machine, folder, **options):
    """Without the pause that follows a failure, which `images pull` skips."""
    expect(machine.images("pull", folder, **options).result(), "ok ")
    expect(machine.play(folder, **options), PAID)


def find(word, pid=None):
    """The newest process with that in its command line, below `pid`, or None."""
    for process in reversed(psutil.Process(pid).children(recursive=True)):
        with suppress(psutil.Error):
            if word in " ".join(process.cmdline()):
                return process
    return None
