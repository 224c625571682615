"""What a verifier needs, and its sandbox does not have."""

import ipaddress
import re
from collections.abc import Iterable

from tmax_gym.curation.audit.episodes import Played
from tmax_gym.curation.audit.instruction import Instruction
from tmax_gym.curation.audit.scene import Scene
from tmax_gym.grading.symptoms import Symptoms
from tmax_gym.images import recipes
from tmax_gym.tasks.files import is_script
from tmax_gym.tasks.findings import Finding
from tmax_gym.tasks.model import Task

_FETCHERS = {"curl", "wget", "git"}
_URL = re.compile(r"(?:https?|ftp)://(?:[^/@]*@)?([\w.-]+)")
_NO_PROGRAM = re.compile(r"(?m)^E +FileNotFoundError: .*directory: '([\w.+-]+)'$")
_RUNNER_MISSING = re.compile(r"(?<=because )(\w[\w.-]*) is missing, on an untouched")
_SINGULARITY_HOOK = re.compile(r"(?m)^[^#\n]*> *(/\.singularity\.d/env/[\w.-]+)")
_LARGEST_SCRIPT = 1 << 20


def needs_network(offline: Played, scene: Scene | None = None) -> Finding | None:
    """`offline` has failed without one."""
    hosts = [host for host in _hosts(scene) if _is_outside(host)] if scene else []
    # If it went on to run its tests, it may have done without.
    is_stuck = offline.reward is None or not offline.tests
    if sign := Symptoms(offline.log).no_network * is_stuck or (hosts and f"it calls {hosts[0]}"):
        summary = f"the verifier needs the network: {sign}"
        return offline.finding("needs_network", "environment_mismatch", summary)
    return None


def missing_tool(failed: Played, task: Task, scene: Scene | None = None) -> Finding | None:
    """One that the instruction mentions may be the agent's to install or write."""
    symptoms, said = Symptoms(failed.log), Instruction(task.instruction)
    names = symptoms.missing_commands | symptoms.missing_modules
    if scene:
        absent = {name for name, place in scene.places.items() if place.kind == "missing"}
        names |= set(_NO_PROGRAM.findall(failed.log)) & absent
        # A script may hide its errors.
        called = (name for name in absent & scene.trace.runs.keys() if "/" not in name)
        names |= {name for name in called if _is_relied_on(name, scene.text)}
        names -= {place.path.rpartition("/")[2].removesuffix(".py") for place in scene.outputs}
    names = {name for name in names if name and not said.mentions(name.partition("_pb2")[0])}
    if names := names | set(_RUNNER_MISSING.findall(failed.log)):
        summary = f"the verifier needs {', '.join(sorted(names))}, which the image lacks"
        return failed.finding("missing_tool", "environment_mismatch", summary)
    return None


def unused_hook(task: Task) -> Finding | None:
    """Tmax's tasks were written under Apptainer, which runs these files before each command."""
    recipe = task.environment.main.image
    if not recipe.context or re.search(r"(?mi)^\s*ENTRYPOINT", recipes.dockerfile(recipe)):
        return None
    files = (path for path in sorted(recipe.context.iterdir()) if path.is_file())
    for file in (path for path in files if path.stat().st_size < _LARGEST_SCRIPT):
        data = file.read_bytes()
        is_run = is_script(file.name, data) or file.name == recipe.dockerfile
        if is_run and (hook := _SINGULARITY_HOOK.search(data.decode(errors="replace"))):
            summary = f"{file.name} relies on {hook[1]} being run at the start, and nothing runs it"
            shown = [f"ls -l {hook[1]}; grep -h ^Name /proc/[0-9]*/status"]
            return Finding("unused_start_hook", "environment_mismatch", summary, shown)
    return None


def _is_relied_on(name: str, verifier: str) -> bool:
    """It is no function of the verifier's, which does not ask first whether it is there."""
    word = re.escape(name)
    excuses = rf"\b{word}\s*\(\)|function {word}\b|(which|command -v|type|hash)\W+{word}\b"
    return bool(re.fullmatch(r"[a-z][\w.+-]*", name)) and not re.search(
        f"{excuses}|except [^\n]*(FileNotFound|OS)Error|except( Exception)?:", verifier
    )


def _hosts(scene: Scene) -> Iterable[str]:
    yield from scene.trace.hosts
    for name, call in scene.trace.runs.items():
        if name.rpartition("/")[2] in _FETCHERS:
            yield from _URL.findall(" ".join(call))


def _is_outside(host: str) -> bool:
    """A name without a dot is a service of the task."""
    try:
        return ipaddress.ip_address(host).is_global
    except ValueError:
        return "." in host.rstrip(".") and not re.search(r"\.(local(host)?|internal)\.?$", host)
