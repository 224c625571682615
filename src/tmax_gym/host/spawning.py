"""Starts a program without stopping the other threads.

`os.posix_spawn` holds the interpreter's lock until the child has had its turn on a core, which on
a busy machine is milliseconds. A call through ctypes lets go of it.
"""

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

_SET_DEFAULT_SIGNALS, _SET_SIGNAL_MASK = 0x4, 0x8
_OPAQUE_BYTES = 512  # More than any of libc's structures here.
_libc = ctypes.CDLL(None)


def _fresh_signals() -> ctypes.Array[ctypes.c_char]:
    attributes, signals = (ctypes.create_string_buffer(_OPAQUE_BYTES) for _ in range(2))
    _libc.posix_spawnattr_init(attributes)
    _libc.posix_spawnattr_setsigmask(attributes, signals)
    _libc.sigfillset(signals)
    _libc.posix_spawnattr_setsigdefault(attributes, signals)
    _libc.posix_spawnattr_setflags(attributes, _SET_DEFAULT_SIGNALS | _SET_SIGNAL_MASK)
    return attributes


_ATTRIBUTES = _fresh_signals()
_under_way: set[threading.Event] = set()


def spawn(argv: Sequence[str | Path], descriptors: Mapping[int, int]) -> int:
    """Its pid. It gets no variables, and `descriptors` as {its: ours}, or else /dev/null."""
    actions, pid = ctypes.create_string_buffer(_OPAQUE_BYTES), ctypes.c_int()
    words = (ctypes.c_char_p * (len(argv) + 1))(*map(os.fsencode, argv))
    _libc.posix_spawn_file_actions_init(actions)
    _under_way.add(returned := threading.Event())
    try:
        for its, ours in descriptors.items():
            _check(_libc.posix_spawn_file_actions_adddup2(actions, ours, its), argv)
        for its in {0, 1, 2} - descriptors.keys():
            null = its, os.fsencode(os.devnull), os.O_RDWR, 0
            _check(_libc.posix_spawn_file_actions_addopen(actions, *null), argv)
        settings = actions, _ATTRIBUTES, words, (ctypes.c_char_p * 1)()
        _check(_libc.posix_spawnp(ctypes.byref(pid), words[0], *settings), argv)
    finally:
        _under_way.remove(returned)
        returned.set()
        _libc.posix_spawn_file_actions_destroy(actions)
    return pid.value


def await_those_under_way() -> None:
    """Each holds a copy of our descriptors, and a file that is open for writing cannot be run."""
    for returned in _under_way.copy():
        returned.wait()


def _check(code: int, argv: Sequence[str | Path]) -> None:
    if code:
        raise OSError(code, os.strerror(code), str(argv[0]))
