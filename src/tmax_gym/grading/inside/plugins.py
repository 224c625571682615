"""Gives pytest the witness, and keeps the agent's plug-ins, conftests and settings from it."""

# ruff: noqa: UP037
import functools
import sys
from contextlib import suppress
from typing import Any

from . import files, shortcuts
from .imports import runner
from .witness import Witness


def install(config_module: Any) -> None:
    manager = config_module.PytestPluginManager
    set_up, load = manager.__init__, manager.load_setuptools_entrypoints

    def set_up_with_witness(self: Any) -> None:
        set_up(self)
        with suppress(AttributeError, KeyError):  # Another pytest may be built otherwise.
            _withhold_settings()  # Only now is all of it loaded.
        if not Witness.is_watching:  # A session inside a test is that test's business.
            self.register(Witness(), "tmax-gym")

    manager.__init__ = set_up_with_witness
    if files.IS_GUARDED and runner.pytest_source != "agent" and sys.version_info >= (3, 8):
        manager.load_setuptools_entrypoints = functools.partialmethod(_load_plugins, load)
        manager.get_plugin = functools.partialmethod(_get_plugin, manager.get_plugin)


@functools.lru_cache(1)
def _withhold_settings() -> None:
    modules: "dict[str, Any]" = sys.modules
    rewrite, findpaths = modules["_pytest.assertion.rewrite"], modules["_pytest.config.findpaths"]
    compile_file, read_cached = rewrite._rewrite_test, rewrite._read_pyc
    load_settings: Any = getattr(findpaths, "load_config_dict_from_file", None)

    def is_conftest(path: object) -> bool:
        return str(path).endswith("/conftest.py")

    def read(path: Any, *rest: object) -> Any:
        if is_conftest(path):
            return None
        config = getattr(sys._getframe(1).f_locals.get("self"), "config", None)
        return read_cached(path, *rest) or shortcuts.recall_test(rewrite, str(path), config)

    rewrite._read_pyc = read
    rewrite._rewrite_test = lambda path, *rest: compile_file(
        _images_version(path) if is_conftest(path) else path, *rest
    )
    findpaths.load_config_dict_from_file = lambda path: load_settings(_images_version(path))


def _images_version(path: Any) -> Any:
    """Or an empty file, if the image has none."""
    name = str(path)
    if not files.is_agents(name):
        return path
    if name.endswith(".py") or b"pytest" in name.encode(errors="replace") + files.read(name):
        files.withhold(name)
    original = files.in_image(name)
    return type(path)(original if files.status(original) else f"{files.HOME}/empty")


def _load_plugins(manager: Any, load: Any, group: str, name: object = None) -> int:
    """Those that the verifier has installed or asked for, and then the image's."""
    runner.is_loading = True
    from importlib import metadata

    find, count = metadata.distributions, 0
    of_image = list(find(path=[files.IMAGE + entry for entry in sys.path if entry[:1] == "/"]))
    changed = [entry for entry in sys.path if not files.is_untouched(entry)]
    of_verifier = list(filter(_is_verifiers_plugin, find(path=changed)))
    try:
        for packages in (of_verifier, of_image):
            runner.is_loading = packages is of_image
            metadata.distributions = packages.copy  # type: ignore[assignment]
            count += load(manager, group, name)
    finally:
        metadata.distributions, runner.is_loading = find, False
    return count


def _is_verifiers_plugin(package: Any) -> bool:
    path = f"{getattr(package, '_path', '')}/entry_points.txt"
    if b"pytest11" not in files.read(path) or files.is_untouched(path):
        return False
    name = (package.metadata["Name"] or "").lower().replace("_", "-")
    if files.is_verifiers(path) or name in files.words("installed"):
        return True
    files.note("package", path)
    return False


def _get_plugin(manager: object, get: Any, name: str) -> object:
    """A test may look for a plug-in that the agent was to install."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name in ("has_plugin", "hasplugin", "getplugin"):
        frame = frame.f_back
    plugin = get(manager, name)
    if plugin is None and frame.f_code.co_filename.startswith(files.TESTS):
        files.note("wanting", name)
    return plugin
