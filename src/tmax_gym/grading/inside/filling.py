"""Makes the memos, in a sandbox that no agent has used. The task's tests are read, never run."""

import marshal
import os
import sys
import warnings
from _frozen_importlib_external import SourceFileLoader

from . import files, memo, shortcuts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_results: "dict[memo.Key, bytes]" = {}
_lacking: "set[str]" = set()


def fill(given: str, sample: str, target: str) -> None:
    """`given` is a folder with the task's Python files, and `sample` a test file of ours."""
    memo.learn = _learn
    for module in list(sys.modules.values()):
        if type(getattr(module, "__loader__", None)) is SourceFileLoader:
            _try(module.__loader__.get_code, module.__spec__.name)  # type: ignore[union-attr]
    _try(lambda: __import__("runpy") and __import__("pytest").main(["-rA", "--noconftest", sample]))
    _save(f"{target}/image.memo")
    for folder, _, names in os.walk(given):
        for path in (f"{folder}/{name}" for name in names):
            _try(_study, files.TESTS + os.path.relpath(path, given), files.read(path))
    _save(f"{target}/task.memo")


def _learn(key: "memo.Key", make: "Callable[[], Any]") -> "Any":
    """What warns as it is compiled must go on doing so: a task may make an error of that."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = make()
    if not caught:
        _results[key] = marshal.dumps(result)
    return result


def _study(path: str, source: bytes) -> None:
    import ast

    rewrite = sys.modules.get("_pytest.assertion.rewrite")
    if rewrite:
        shortcuts.rewritten(rewrite, path, source)
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                _try(_import_library, alias.name, [])
        elif isinstance(node, ast.ImportFrom) and not node.level:
            _try(_import_library, node.module, [alias.name for alias in node.names])


def _import_library(name: str, parts: "list[str]") -> None:
    """Only one that the image has no bytecode for."""
    from importlib.util import find_spec

    package = name.partition(".")[0]
    spec = find_spec(package)
    if package in _lacking or (
        spec and spec.cached and "/lib/python3" in spec.cached and not files.status(spec.cached)
    ):
        _lacking.add(package)  # The import leaves some behind.
        __import__(name, fromlist=parts)


def _try(action: "Callable[..., object]", *arguments: object) -> None:
    try:
        action(*arguments)
    except (Exception, SystemExit):  # What fails here is compiled when it is needed.
        return


def _save(path: str) -> None:
    with open(path, "wb") as file:  # noqa: PTH123
        file.write(memo.pack(_results))
    _results.clear()
