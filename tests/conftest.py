import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from unittest import mock

import engines
import gymnasium as gym
import pytest
from hypothesis import settings
from support import BACKEND, copy_images, descendants_named, wait_until

import tmax_gym
from tmax_gym.envs.env import TerminalEnv
from tmax_gym.envs.specs import register_known_tasks
from tmax_gym.envs.standby import Standby
from tmax_gym.host import linux, paths
from tmax_gym.host.launcher import in_namespaces
from tmax_gym.host.tools import find_tools
from tmax_gym.images.recipes import STARTER_RECIPE
from tmax_gym.sandbox.backends import get_backend

STARTER = '[environment]\ndocker_image = "tmax-gym-starter"\n'
PAY_IF_DONE = (
    "[ -e /done ] && echo 1 >/logs/verifier/reward.txt || echo 0 >/logs/verifier/reward.txt"
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background jobs ignore SIGINT, and so would the programs that we test Ctrl-C on.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """A run on Docker repeats the tests that start a sandbox, and adds those marked for it."""

    def is_wanted(item):
        if only := item.get_closest_marker("only_on"):
            return only.args == (BACKEND,)
        return BACKEND == "native" or {"start", "backend"} & set(item.fixturenames)

    items[:] = filter(is_wanted, items)
    if os.environ.get("IS_A_REPEAT") and not os.environ.get("ALL_CASES"):
        items[:] = every_fourth_case(list(items))
    # While the other lanes are at their busiest.
    items.sort(key=lambda item: "a_silent_minute" not in item.name)


def every_fourth_case(items):
    """Of each test that has many. The conformance suite stays whole: it is what a repeat is for."""
    for name, group in groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(group)
        yield from cases if "conformance" in name or len(cases) <= 4 else cases[::4]


def require(is_there, what):
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


@pytest.fixture(scope="session", autouse=True)
def home():
    """A home of the tests' own. Name one in TMAX_GYM_TEST_HOME to keep images between runs.

    It starts with the images of the home in TMAX_GYM_TEST_SEED, if there is one.
    """
    kept = os.environ.get("TMAX_GYM_TEST_HOME")
    folder = Path(kept or tempfile.mkdtemp(prefix="tmax-gym-tests-", dir="/var/tmp"))
    folder.chmod(0o755)  # Ordinary users run its tools too.
    os.environ["TMAX_GYM_HOME"] = str(folder)
    os.environ.pop("TMAX_GYM_SCRATCH", None)
    os.environ["DOCKER_HOST"] = f"unix://{folder}/no-engine"  # Never the machine's own.
    os.environ.pop("DOCKER_TLS_VERIFY", None)
    os.environ.pop("RAY_ADDRESS", None)
    # Nor any real hub or registry.
    os.environ |= {"HF_ENDPOINT": "http://127.0.0.1:9", "HF_HOME": str(folder / "hf")}
    os.environ["TMAX_GYM_HARBOR_REGISTRY"] = str(folder / "no-registry.json")
    if seed := os.environ.pop("TMAX_GYM_TEST_SEED", None):
        copy_images(Path(seed, "scratch"), paths.scratch())
        find_tools()  # As a build would have, while there is a network.
    yield folder
    get_backend().close()
    if not kept:
        subprocess.run(in_namespaces(["rm", "-rf", str(folder)]), check=True)


@pytest.fixture(scope="session")
def engine(home):
    require(os.geteuid() == 0 and shutil.which("dockerd"), "root and dockerd")
    with engines.dockerd(home / "docker") as engine:
        os.environ["DOCKER_HOST"] = engine.address
        yield engine
        get_backend("docker").close()


@pytest.fixture
def backend(request):
    if BACKEND == "docker":
        request.getfixturevalue("engine")
    return get_backend(BACKEND)


@pytest.fixture
def write_task(tmp_path):
    """By default: on the starter image, with no network, and solved by `touch /done`."""

    def write(name="task", *, toml="", dockerfile=None, test=PAY_IF_DONE, files=()):
        if "[environment]" not in toml:
            toml += "\n[environment]\n"
        settings = "[environment]\n" + 'network_mode = "no-network"\n' * ("network" not in toml)
        if dockerfile is None and "docker_image" not in toml:
            settings = settings.replace("[environment]\n", STARTER)
        contents = {
            "task.toml": toml.replace("[environment]\n", settings),
            "instruction.md": "Create /done.\n",
            "tests/test.sh": test,
            "solution/solve.sh": "touch /done",
            "environment/Dockerfile": dockerfile,
            **dict(files),
        }
        for path, content in contents.items():
            if content is not None:
                file = tmp_path / name / path
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def start(write_task, backend):
    """Returns an env that has been reset, for a task folder or else the default task."""
    envs = []

    def start(folder=None, spare=False, **options):
        envs.append(
            TerminalEnv(
                folder or write_task("default"),
                **{"max_steps": None, "backend": BACKEND, **options},
            )
        )
        # Few tests reset again, and on Docker a spare sandbox costs as much as the test.
        with nullcontext() if spare else mock.patch.object(Standby, "prepare"):
            envs[-1].reset()
        return envs[-1]

    yield start
    for env in envs:
        env.close()


@pytest.fixture
def forget_registrations(home):
    before = dict(gym.registry)
    for env_id in [each for each in before if each.startswith("tmax/")]:
        del gym.registry[env_id]
    register_known_tasks()
    yield
    gym.registry.clear()
    gym.registry.update(before)
    (home / "catalogue.sqlite").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def loopback_only(home):
    """A network namespace with no way out. What needs one is installed and built first."""
    require(os.geteuid() == 0 and shutil.which("ip"), "root and iproute2")
    get_backend("native").images.ensure(STARTER_RECIPE, "starter")
    script = "ip link set lo up; echo; read -r _"
    command, pipe = ["unshare", "--net", "sh", "-c", script], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        holder.stdout.readline()
        yield holder.pid


@pytest.fixture(scope="module")
def offline(loopback_only, request):
    """Puts this thread there, and so every thread and process that it starts. Ray needs it."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as way_back:
        linux.join_namespace(loopback_only, "net")
        yield
        # Starting Ray takes 5 s, so it stays for the next module if that is offline too.
        if (ray := sys.modules.get("ray")) and "offline" not in fixtures_after(request):
            ray.shutdown()
        linux.join_namespace(way_back.pid, "net")


def fixtures_after(request):
    """Those that the next module uses."""
    modules = groupby(request.session.items, lambda item: item.module)
    for module, _ in modules:
        if module is request.module:
            return {name for item in next(modules, (None, ()))[1] for name in item.fixturenames}


@pytest.fixture(scope="module")
def pool(offline):
    from tmax_gym.rollout.cluster import connect

    connect(object_store_memory=512 << 20)  # Or it would end with the pool.
    with tmax_gym.Pool() as pool:
        yield pool
    wait_until(lambda: not descendants_named("ray::Host") + descendants_named("ray::Coord"))
    assert not descendants_named("keeper")[2:]


@pytest.fixture
def as_root():
    has_tools = shutil.which("ip") and shutil.which("newuidmap")
    require(os.geteuid() == 0 and has_tools, "root, iproute2 and uidmap")


@pytest.fixture
def python():
    """Starts a script in a new Python, with its input and output on pipes."""
    processes = []

    def python(script, *arguments, **options):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(subprocess.Popen(command, **pipes | options))
        return processes[-1]

    yield python
    for process in processes:
        with process:
            process.kill()
