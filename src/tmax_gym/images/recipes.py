"""What both kinds of image store work out from a recipe."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tmax_gym.errors import SandboxError, TaskError, TmaxGymError
from tmax_gym.host.progress import printable
from tmax_gym.images import contexts
from tmax_gym.images.bundled import KEEPER, STARTER, Bundled
from tmax_gym.images.registries import short_name
from tmax_gym.tasks.model import STARTER_IMAGE, ImageRecipe

STARTER_RECIPE = ImageRecipe(STARTER_IMAGE)
KEEPER_RECIPE = ImageRecipe(KEEPER.name)
TAG_PREFIX = "localhost/tmax-gym/"
LOG_LINES = 30
STALLED = "the registry has stalled, or keeps asking us to wait"
_STALL_SECONDS, _PAUSES = 90, (1, 2, 4, 8, 16)  # buildah waits up to 60 s after a 429.
_STARTER_NAMES = {STARTER_IMAGE, f"{STARTER_IMAGE}:latest"}
_MACHINE_FAULTS = re.compile(
    r"no space left|disk quota|pinging container registry|dial tcp|too ?many ?requests"
    r"|unexpected EOF|status ?(code)?: (429|5\d\d)|temporary failure (in name resolution|resolving)"
    r"|error running container|pasta failed|Client\.Timeout|network bridge not found"
    r"|could ?n.t resolve|network is unreachable|connection (timed out|reset by)|read timed out"
    r"|(exit status|code:) (137|143)|invalid username/password|context cancel+ed"
    r"|input/output error|cannot allocate memory|too many open files|signal: (killed|terminated)"
    r"|code = (Unavailable|Canceled)|(committing|mounting new) container",
    re.IGNORECASE,
)
_NO_SUCH_IMAGE = re.compile(
    r"(manifest|name) unknown|not found(:|$)|StatusCode: 404|access (to .* is )?denied|denied: "
    r"|no matching manifest|no image found|invalid reference|must be lowercase|max depth exceeded",
    re.MULTILINE,
)
# buildah looks through every stored image for a cached step, and fails if one goes meanwhile.
_EVICTION = re.compile(
    r"^Error: .*((image|layer) not known|checking if cached image exists"
    r"|/storage/overlay\S*: no such file)",
    re.MULTILINE,
)
_HEREDOC = re.compile(r"(?<!<)<<-?[\"']?([A-Za-z_]\w*)")


@dataclass
class BuildError(Exception):
    """A pull or a build has failed."""

    step: str
    log: str
    timed_out: bool = False
    mishap: str = ""  # What the machine did to it, if we have seen that.
    is_busy: bool = False  # The registry may answer a later try.

    def blame(self, name: str, recipe: ImageRecipe) -> TmaxGymError:
        """A build is the task's fault unless there is a sign against that. Else the reverse."""
        what = f"took over {recipe.build_timeout:g} s" if self.timed_out else "failed"
        where = f" at {self.step}" * bool(self.step) + f": {self.mishap}" * bool(self.mishap)
        log = f"\nThe log ends:\n{self.log}" * bool(self.log)
        message = printable(f"making the image {name} {what}{where}{log}")
        machine = self.timed_out or self.mishap or self.is_busy or self.met_an_eviction()
        if machine or bundled(recipe) or _MACHINE_FAULTS.search(self.log):
            return SandboxError(message)
        is_tasks = recipe.context or (recipe.name and _NO_SUCH_IMAGE.search(self.log))
        return TaskError(message) if is_tasks else SandboxError(message)

    def met_an_eviction(self) -> bool:
        return bool(_EVICTION.search(self.log))


def pull_patiently(pull: Callable[[float, float], None], timeout: float) -> None:
    """`pull` gets the seconds that are left, and those after which it counts as stalled."""
    deadline = time.monotonic() + timeout
    for pause in (*_PAUSES, None):
        stall, left = min(_STALL_SECONDS, timeout / 3), deadline - time.monotonic()
        try:
            return pull(left, stall)
        except BuildError as error:
            may_pass = error.is_busy or error.mishap == STALLED
            if not (may_pass and pause) or time.monotonic() + pause + stall > deadline:
                raise
            time.sleep(pause)


def recipe_key(recipe: ImageRecipe, as_in_0_1: bool = False) -> str:
    """Equal for recipes with the same content, on any machine and backend.

    Version 0.1 took a name and a context as they were. For tidy ones, that gives the same key.
    """
    digest = hashlib.sha256()
    if own := bundled(recipe):
        recipe = ImageRecipe(own.name)
    name = recipe.name
    if name and (name in _STARTER_NAMES or not as_in_0_1):
        name = short_name(name)
    try:
        base = own or (STARTER if uses_starter(recipe) else None)
        digest.update(json.dumps([name, recipe.workdir, base and base.recipe]).encode())
        settings = [recipe.arguments, recipe.target, recipe.platform]
        if any(settings) or recipe.dockerfile != ImageRecipe.dockerfile:
            digest.update(json.dumps([*settings, dockerfile(recipe)], sort_keys=True).encode())
        if recipe.context:
            for entry in contexts.as_saved(recipe.context) if as_in_0_1 else context(recipe):
                digest.update(entry.fingerprint())
    except OSError as error:
        raise TaskError(f"cannot read {error.filename}: {error.strerror}") from None
    return digest.hexdigest()[:16]


def image_name(recipe: ImageRecipe, label: str) -> str:
    """For people."""
    return label if recipe.context else own.name if (own := bundled(recipe)) else str(recipe.name)


def context(recipe: ImageRecipe) -> list[contexts.Entry]:
    """What its build gets."""
    assert recipe.context
    file = None if recipe.name else recipe.context / recipe.dockerfile
    return contexts.tidied(recipe.context, file)


def bundled(recipe: ImageRecipe) -> Bundled | None:
    """The image of our own that the recipe asks for as it is."""
    if recipe.context:
        return None
    return KEEPER if recipe.name == KEEPER.name else STARTER if uses_starter(recipe) else None


def uses_starter(recipe: ImageRecipe) -> bool:
    return recipe.name in _STARTER_NAMES if recipe.name else STARTER_IMAGE in dockerfile(recipe)


def dockerfile(recipe: ImageRecipe) -> str:
    """Empty for a prebuilt image that is used as it is."""
    if not recipe.context:
        return ""
    if recipe.name:
        return f"FROM {recipe.name}\nCOPY {json.dumps(['.', (recipe.workdir or '.') + '/'])}\n"
    return (recipe.context / recipe.dockerfile).read_text("utf-8-sig", "surrogateescape")


def base_images(recipe: ImageRecipe) -> list[str]:
    """The images that its Dockerfile names, other than the starter image."""
    values, names, own = dict(recipe.arguments), [], {"scratch", *_STARTER_NAMES}
    for keyword, *words in _instructions(dockerfile(recipe)):
        plain = [word for word in words if not word.startswith("--")]
        if keyword.upper() == "ARG":
            for name, _, value in (word.partition("=") for word in words):
                values.setdefault(name, value.strip("\"'"))
        elif keyword.upper() == "FROM":
            names += plain[:1]
            own.update(stage.lower() for stage in plain[2:])
        elif keyword.upper() == "COPY":
            names += (word[7:] for word in words if word.startswith("--from="))
    names = [re.sub(r"\$\{?(\w+)\}?", lambda m: values.get(m[1], m[0]), name) for name in names]
    return [
        name
        for name in dict.fromkeys(names)
        if re.fullmatch(r"(?!\d+$)\w[\w.:/@-]*", name) and name.lower() not in own
    ]


def _instructions(text: str) -> Iterator[list[str]]:
    """The words of each. A script's own `from` or `FROM` must not pass for one."""
    lines, words = iter(text.splitlines()), []
    for line in map(str.strip, lines):
        if not line or line.startswith("#"):
            continue
        words += line.removesuffix("\\").split()
        if words and not line.endswith("\\"):
            yield words
            for end in _HEREDOC.findall(" ".join(words)):
                any(inner.strip() == end for inner in lines)
            words = []


BUNDLED_KEYS = {recipe_key(recipe): recipe for recipe in (STARTER_RECIPE, KEEPER_RECIPE)}
