"""Decides where each module comes from.

The runner, which is the standard library and pytest, comes from the image and imports only from
the image. Whatever else the tests import comes from the sandbox.
"""

# ruff: noqa: UP037
import _frozen_importlib_external as machinery
import posix
import sys

from . import files, shortcuts
from .files import IMAGE, in_image, in_sandbox, is_agents, is_site, status, withhold

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any

_OURS = __name__.partition(".")[0]
_MACHINERY = ("importlib", "_frozen_importlib", "_pytest.assertion.rewrite", _OURS)


class Runner:
    def __init__(self) -> None:
        self.packages = {"pytest", _OURS}
        self.is_loading = True  # While it is, every import is the runner's.
        self.standard_folders: "tuple[str, ...]" = ()  # Empty if this Python is not the image's.
        self.implied_folders: "tuple[str, ...]" = ()  # Searched first, though no test has asked.
        self.pytest_source = "image"  # Or "verifier", or "agent".
        self.deferred: "list[Callable[[], object]]" = []  # The code in the agent's .pth files.
        self.before_abrupt_exit: "Callable[[int], object]" = id

    def _exit(self, status: int) -> None:
        self.before_abrupt_exit(status)
        posix._exit(status)

    def find_pytest(self) -> None:
        if "os" in sys.modules:  # Now, before any code of pytest's can keep the real one.
            sys.modules["os"]._exit = self._exit  # type: ignore[attr-defined]
        if sys.argv[0].endswith(("-m", "pytest", "py.test")) and "--version" not in sys.argv:
            files.note("called")
            shortcuts.before_loading_pytest()
        places = [entry + "/pytest/__init__.py" for entry in sys.path if is_site(entry)]
        if any(map(files.is_verifiers, places)):
            self.pytest_source = "verifier"
        elif any(map(status, places)) and not any(status(IMAGE + place) for place in places):
            self.pytest_source = "agent"

    def asks_for(self, name: str) -> bool:
        """True for an import statement of its own, but not for an import on behalf of the tests."""
        if self.is_loading or name.partition(".")[0] in ("pytest", "_pytest"):
            return True
        frame = _importer()
        if not (frame and _names(frame, name)):
            return False
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        return package in self.packages or frame.f_code.co_filename.startswith("<frozen")


runner = Runner()


def _importer() -> "FrameType | None":
    frame: "FrameType | None" = sys._getframe(1)
    while frame and frame.f_code.co_name != "<module>":
        if not str(frame.f_globals.get("__name__")).startswith(_MACHINERY):
            break
        frame = frame.f_back
    return frame


def _names(frame: "FrameType", module: str) -> bool:
    """Whether the code itself names the module, perhaps relatively or in a `from` list."""
    names, parts = frame.f_code.co_names, module.split(".")
    return module in names or any(known.partition(".")[0] in parts for known in names)


def _plain_finder(folder: str) -> "Any":
    loaders = machinery._get_supported_file_loaders()  # type: ignore[attr-defined]
    return machinery.FileFinder(folder, *loaders)


def _other_finder(entry: str) -> "Any":
    """For an archive, or what else a hook takes."""
    for hook in sys.path_hooks:
        try:
            if hook is not Finder:
                return hook(entry)
        except ImportError:
            continue
    raise ImportError(entry)


class Finder(machinery.FileFinder):
    """For one entry of `sys.path`, or one package's folder."""

    def __init__(self, entry: str) -> None:
        folder = in_sandbox(entry)
        if folder[:1] != "/":
            folder = posix.getcwd() + ("" if folder == "." else "/" + folder)
        self._folder = "/" + folder.strip("/")
        super().__init__(self._folder)
        self._is_of_image, self._is_site = entry.startswith(IMAGE), is_site(folder)
        # An overlay copies a folder up, with a new ctime, before anything below it changes.
        self._is_untouched = files.is_untouched(self._folder)
        self._image, self._live = _plain_finder(IMAGE + self._folder), _plain_finder(self._folder)
        if not (status(folder + "/.") or status(IMAGE + folder + "/.")):
            self._live = _other_finder(entry)

    def invalidate_caches(self) -> None:
        self._is_untouched = files.is_untouched(self._folder)
        if hasattr(self._live, "invalidate_caches"):
            self._live.invalidate_caches()

    def find_spec(self, fullname: str, target: object = None) -> "ModuleSpec | None":
        if fullname == "pytest":
            runner.find_pytest()
        spec = self._choose(fullname) if files.IS_GUARDED else self._in_sandbox(fullname)
        if spec and spec.loader and fullname == "_pytest.config":
            _after_loading(spec.loader, _watch_pytest)
        elif spec and fullname in shortcuts.BY_MODULE and str(spec.origin).startswith(IMAGE):
            _after_loading(spec.loader, shortcuts.BY_MODULE[fullname])
        return spec

    def _in_sandbox(self, name: str) -> "ModuleSpec | None":
        if hasattr(self._live, "find_spec"):
            return self._live.find_spec(name)  # type: ignore[no-any-return]
        loader = self._live.find_module(name)  # An archive, before Python 3.10.
        return loader and machinery.spec_from_file_location(name, loader=loader)

    def _choose(self, name: str) -> "ModuleSpec | None":
        is_standard = not self._is_site and self._folder.startswith(runner.standard_folders)
        for_runner = not is_standard and runner.asks_for(name)
        is_pinned = is_standard or (
            self._is_site and for_runner and runner.pytest_source == "image"
        )
        original = self._image.find_spec(name) if is_pinned or self._is_of_image else None
        if original and original.origin:
            spec = self._images_or_verifiers(original, is_standard)
        elif is_standard and self._is_untouched:
            return original
        else:
            spec = self._unless_planted(name, is_pinned)
        if spec and (for_runner or is_standard):
            runner.packages.add(name.partition(".")[0])
        return spec

    def _images_or_verifiers(
        self, original: "ModuleSpec", is_standard: bool
    ) -> "ModuleSpec | None":
        file = in_image(in_sandbox(original.origin or ""))
        if not self._is_untouched or file != original.origin:
            live = self._in_sandbox(original.name)
            path = (live and live.origin) or in_sandbox(original.origin or "")
            if is_agents(path):
                withhold(path)
            # The standard library must be that of the running program.
            elif not (files.is_untouched(path) or (is_standard and files.is_verifiers(path))):
                return live
        if file == original.origin:
            return original
        return machinery.spec_from_file_location(original.name, file)

    def _unless_planted(self, name: str, is_pinned: bool) -> "ModuleSpec | None":
        live = self._in_sandbox(name)
        path = live.origin if live and live.has_location else None
        if not path:
            return live
        # A library of another Python is not ours to judge, and nor is a project's own package.
        is_judged = is_pinned or not (self._is_site or "." in name or "/lib/python3" in path)
        is_unwanted = (is_judged and runner.asks_for(name)) or self._would_shadow(name)
        if is_unwanted and not status(in_image(path)) and is_agents(path):
            withhold(path)
            return None
        return live

    def _would_shadow(self, name: str) -> bool:
        """Whether a file here takes the place of a library of the image's, unasked."""
        times_asked_for = sys.path.count(self._folder) + sys.path.count("") - 1
        if self._folder not in runner.implied_folders or times_asked_for > 0:
            return False
        libraries = (e for e in sys.path if is_site(e) or e.startswith(runner.standard_folders))
        return any(_plain_finder(IMAGE + folder).find_spec(name) for folder in libraries)


def _after_loading(loader: "Any", action: "Callable[[Any], None]") -> None:
    execute = loader.exec_module

    def exec_module(module: object) -> None:
        execute(module)
        action(module)

    loader.exec_module = exec_module


def _watch_pytest(config_module: object) -> None:
    from .plugins import install

    install(config_module)


class LastResort:
    """Some editable installs work through a .pth file's code. It runs once a test needs that."""

    def find_spec(self, name: str, path: "Any" = None, target: object = None) -> "Any":
        if not runner.deferred or runner.asks_for(name):
            return None
        frame = _importer()
        if frame and "/lib/python3" in frame.f_code.co_filename and _names(frame, name):
            return None  # Libraries try many imports that are meant to fail.
        while runner.deferred:
            try:
                runner.deferred.pop(0)()
            except Exception:  # As `site` would.
                continue
        others = (finder for finder in sys.meta_path if finder is not self)
        return next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
