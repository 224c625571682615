"""Spares pytest work that has no effect on the tests, such as compiling what the memo holds."""

import _sre  # type: ignore[import-not-found]
import atexit
import gc
import sys

from . import files, memo

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def for_patterns(compiler: "Any") -> None:
    plain = compiler.compile

    def arguments(pattern: "Any", flags: int) -> "Any":
        """What the compiler hands to the engine."""
        engine, _sre.compile = _sre.compile, lambda *given: given
        try:
            pattern, flags, code, *rest = plain(pattern, flags)
        finally:
            _sre.compile = engine
        return (pattern, int(flags), list(map(int, code)), *rest)

    def compile_pattern(pattern: "Any", flags: int = 0) -> "Any":
        if type(pattern) not in (str, bytes) or type(flags) is not int:
            return plain(pattern, flags)
        key = "pattern", type(pattern) is str, pattern, flags
        known = memo.recall(key, lambda: arguments(pattern, flags))
        return _sre.compile(*known) if known else plain(pattern, flags)

    compiler.compile = compile_pattern


def for_dataclasses(dataclasses: "Any") -> None:
    def run(text: str, *names: "Any") -> None:
        code = memo.recall(("methods", text), lambda: compile(text, "<string>", "exec"))
        exec(code or text, *names)

    dataclasses.exec = run


def recall_test(rewrite: "Any", path: str, config: "Any") -> "Any":
    """pytest rewrites the assertions of the tests and of every plug-in."""
    if not config or config.getini("enable_assertion_pass_hook"):
        return None
    return rewritten(rewrite, path, files.read(path))


def rewritten(rewrite: "Any", path: str, source: bytes) -> "Any":
    if not rewrite.__file__.startswith(files.IMAGE):
        return None

    def make() -> "Any":
        tree = rewrite.ast.parse(source, path)
        rewrite.rewrite_asserts(tree, source, path, None)
        return compile(tree, path, "exec")

    return memo.recall_code(rewrite.PYTEST_TAG, path, source, make)


def before_loading_pytest() -> None:
    gc.disable()  # Loading it makes no garbage.
    atexit.register(_leave_runner_standing)  # The first to be registered is the last to run.


def after_loading_pytest() -> None:
    """Its objects, and none of the tests', are left out of every search for garbage."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _leave_runner_standing() -> None:
    """Python takes apart only the modules that it finds listed at its end."""
    for path, name in _module_files():
        if path.startswith(files.IMAGE) and name != "warnings":  # Its filters count until then.
            del sys.modules[name]


def before_reporting_failure(inspect: "Any") -> None:
    """To place one frame, `inspect` would follow the links in the path of every module."""
    getattr(inspect, "modulesbyfile", {}).update(_module_files())


def _module_files() -> "list[tuple[str, str]]":
    """With each module's name. No lazy module is woken."""
    plain = [(name, vars(it)) for name, it in sys.modules.copy().items() if type(it) is type(sys)]
    named = [
        (known.get("__file__"), name) for name, known in plain if known.get("__name__") == name
    ]
    return [(path, name) for path, name in named if type(path) is str]


BY_MODULE = {
    "re._compiler" if sys.version_info >= (3, 11) else "sre_compile": for_patterns,
    "dataclasses": for_dataclasses,
}
