"""Keeps the agent's files out of a Python's start-up."""

# ruff: noqa: UP037
import posix
import sys

from . import files, memo
from .files import IMAGE, in_image, in_sandbox, is_agents, status, withhold
from .imports import Finder, LastResort, runner

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def start() -> None:
    memo.note = files.note
    is_images = sys.executable.startswith(IMAGE)
    if is_images:
        _leave_image()
    elif status("/proc/self/exe"):
        is_images = files.is_untouched(posix.readlink("/proc/self/exe"))
    given = _variable(b"PYTHONPATH").split(":")
    runner.standard_folders = tuple(entry for entry in sys.path if is_images and entry not in given)
    searches_here = getattr(sys, "argv", [""])[0] in ("-m", "-c", "-", "")
    runner.implied_folders = (*given, *[posix.getcwd()] * searches_here)
    runner.is_loading = not sys.flags.no_site
    sys.path_hooks.insert(0, Finder)
    sys.path_importer_cache.clear()
    sys.meta_path.insert(0, _Site())
    if (files.PAYS_FROM_PYTHON or files.HAS_DATA) and hasattr(sys, "addaudithook"):
        from . import opening

        if files.PAYS_FROM_PYTHON:
            sys.addaudithook(opening.before_paying)
        if files.HAS_DATA:
            sys.addaudithook(opening.refuse_links_to_tests)


def _variable(name: bytes) -> str:
    return posix.environ.get(name, b"").decode("utf-8", "surrogateescape")


def _leave_image() -> None:
    """It was started from the image's files, but must take itself for the sandbox's Python."""
    for name in ("prefix", "exec_prefix", "base_prefix", "base_exec_prefix", "_base_executable"):
        setattr(sys, name, in_sandbox(getattr(sys, name, "")))
    sys.path[:] = map(in_sandbox, sys.path)
    sys.executable = _variable(b"TMAX_GYM_PYTHON")
    environment = sys.executable.rsplit("/", 2)[0]
    is_sites_job = sys.version_info < (3, 14)
    if status(f"{IMAGE}{environment}/pyvenv.cfg") and not is_sites_job:
        sys.prefix = sys.exec_prefix = environment


class _Site:
    """Runs `site` with an `exec` of ours, through which it passes the code of .pth files."""

    _loader: "Any"

    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != "site":
            return None
        sys.meta_path.remove(self)
        spec: "Any" = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)))
        self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        module.exec, executable = _run_or_defer, sys.executable
        # A pyvenv.cfg that was planted beside the program would choose the site folders.
        for path in (executable.rsplit("/", up)[0] + "/pyvenv.cfg" for up in (1, 2)):
            is_new = status(path) and not status(IMAGE + path)
            if is_new and status(in_image(executable)) and is_agents(path):
                withhold(path)
                sys.executable = IMAGE + executable
        files.note("starting")
        try:
            self._loader.exec_module(module)
        finally:
            sys.executable, runner.is_loading = executable, False
            del module.exec
        files.note("started")
        sys.meta_path.append(LastResort())


def _run_or_defer(line: str) -> None:
    frame = sys._getframe(1)
    names = dict(frame.f_locals)
    path = names.get("fullname", "")

    def run(sitedir: object = names.get("sitedir")) -> None:  # Some lines look in our frame for it.
        exec(line, frame.f_globals, names)

    if is_agents(path) and line.strip().encode() not in files.read(in_image(path)).splitlines():
        withhold(path)
        runner.deferred.append(run)
    else:
        run()
