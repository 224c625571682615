"""What this Python has compiled before, on an untouched sandbox.

Each result is filed under all that it was made from, so a changed source finds nothing. This
module loads first, and so serves the rest of the guard too.
"""

import _frozen_importlib_external as machinery
import _imp
import _io
import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Key = tuple[object, ...]

PYTHON = sys.version, sys.flags.optimize
_MUCH_SOURCE = 300_000  # Bytes. Compiling that takes a good part of what a memo costs to make.
_places: "dict[Key, tuple[str, int, int]]" = {}
_without_bytecode: "set[str]" = set()  # Files in read-only folders.
_source_missed = 0
note: "Callable[[str], object]" = id  # Until the rest of the guard is loaded.
learn: "Callable[[Key, Callable[[], Any]], Any] | None" = None  # Only while a memo is made.


def pack(results: "dict[Key, bytes]") -> bytes:
    """The size of an index, the index, and the results."""
    index, end = [], 0
    for key, data in results.items():
        index.append((key, end, len(data)))
        end += len(data)
    head = marshal.dumps((PYTHON, index))
    return b"".join((len(head).to_bytes(8, "big"), head, *results.values()))


def _open(path: str) -> None:
    try:
        with _io.FileIO(path) as file:
            head = file.read(int.from_bytes(file.read(8), "big"))
        python, index = marshal.loads(head)
    except (OSError, EOFError, ValueError):  # There is none, or it is a later Python's.
        return
    for key, start, size in index if python == PYTHON else ():
        _places[key] = path, 8 + len(head) + start, size
        if key[0] == "module" and key[1].startswith("/.tmax-gym/"):
            _without_bytecode.add(key[1])


def recall(key: "Key", make: "Callable[[], Any]") -> "Any":
    """What `make` would give, or else None."""
    if key not in _places:
        return learn and learn(key, make)
    path, start, size = _places[key]
    try:
        with _io.FileIO(path) as file:
            file.seek(start)
            return marshal.loads(file.read(size))
    except OSError:  # A test may have used up its descriptors, or changed its root.
        return None


def recall_code(kind: str, path: str, source: bytes, make: "Callable[[], Any]") -> "Any":
    global _source_missed
    code = recall((kind, path, len(source), _imp.source_hash(0, source)), make)
    _source_missed += 0 if code else len(source)
    if _source_missed > _MUCH_SOURCE:
        note("compiled")
    return code


def _source_to_code(
    self: object, data: "Any", path: "Any", *rest: object, **options: object
) -> "Any":
    def make() -> "Any":
        return _compile(self, data, path, *rest, **options)

    is_import = type(data) is bytes and type(path) is str and not options
    return (is_import and recall_code("module", path, data, make)) or make()


def _get_code(self: "Any", name: str) -> "Any":
    """Python would look for bytecode in vain, and then try in vain to leave some."""
    if self.path in _without_bytecode:
        return self.source_to_code(self.get_data(self.path), self.path)
    return _load(self, name)


_Loader: "Any" = machinery.SourceFileLoader
_compile, _load = _Loader.source_to_code, _Loader.get_code


def start(folder: str) -> None:
    for name in ("image", "task"):
        _open(f"{folder}/{name}.memo")
    _Loader.source_to_code, _Loader.get_code = _source_to_code, _get_code
