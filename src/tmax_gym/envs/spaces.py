"""A space for any text, which also works in vector envs."""

import multiprocessing
from collections.abc import Iterable, Sequence
from typing import Any, overload

import numpy as np
from gymnasium import spaces
from gymnasium.vector import utils
from numpy.typing import NDArray

_LENGTH_BYTES = 8
_SAMPLE_CHARS = 16


class AnyText(spaces.Text):
    """Every string of up to `max_length` characters. `spaces.Text` takes only a fixed alphabet."""

    def __init__(self, max_length: int) -> None:
        super().__init__(max_length, min_length=0)

    def contains(self, x: Any) -> bool:
        return isinstance(x, str) and len(x) <= self.max_length

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        """A short word, unless told a length."""
        if mask is None and probability is None:
            mask = (int(self.np_random.integers(1, min(_SAMPLE_CHARS, self.max_length) + 1)), None)
        return super().sample(mask, probability)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"AnyText({self.max_length})"


class _SharedTexts(Sequence[str]):
    """The latest observation of each worker. AsyncVectorEnv makes this once, and copies it."""

    def __init__(self, buffers: Sequence[Any]) -> None:
        self._buffers = buffers

    def __len__(self) -> int:
        return len(self._buffers)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[str]: ...
    def __getitem__(self, index: int | slice) -> str | Sequence[str]:
        if isinstance(index, slice):
            return _SharedTexts(self._buffers[index])
        view = memoryview(self._buffers[index]).cast("B")
        length = int.from_bytes(view[:_LENGTH_BYTES])
        return str(view[_LENGTH_BYTES : _LENGTH_BYTES + length], "utf-8", "surrogatepass")

    def __deepcopy__(self, memo: object) -> NDArray[np.object_]:
        return _batch(self)


def _batch(texts: Iterable[str]) -> NDArray[np.object_]:
    return np.fromiter(texts, dtype=object)


@utils.concatenate.register(AnyText)
def _concatenate(space: AnyText, items: Iterable[str], out: object) -> NDArray[np.object_]:
    return _batch(items)


@utils.create_shared_memory.register(AnyText)
def _create(space: AnyText, n: int = 1, ctx: Any = multiprocessing) -> list[Any]:
    return [ctx.RawArray("B", _LENGTH_BYTES + 4 * space.max_length) for _ in range(n)]


@utils.read_from_shared_memory.register(AnyText)
def _read(space: AnyText, shared_memory: list[Any], n: int = 1) -> _SharedTexts:
    return _SharedTexts(shared_memory)


@utils.write_to_shared_memory.register(AnyText)
def _write(space: AnyText, index: int, value: str, shared_memory: list[Any]) -> None:
    data = value.encode(errors="surrogatepass")
    data = len(data).to_bytes(_LENGTH_BYTES) + data
    memoryview(shared_memory[index]).cast("B")[: len(data)] = data
