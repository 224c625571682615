"""From the text of a compose file to its checked contents."""

import io
import itertools
from collections import ChainMap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import yaml
from dotenv.parser import parse_stream

from tmax_gym.errors import TaskError
from tmax_gym.tasks.compose.interpolation import Interpolation
from tmax_gym.tasks.compose.schema import MAX_BYTES, ComposeFile
from tmax_gym.tasks.config import faults_of, read_text

_MAX_VALUES = 100_000  # With aliases, a small file can stand for billions.
_TAGS_OF_TEXT = ":bool", ":int", ":float", ":timestamp"


class _Loader(yaml.SafeLoader):
    """Leaves values as text. PyYAML would read `no` as false and `22:22` as a number."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        start: [(tag, pattern) for tag, pattern in rules if tag.endswith((":null", ":merge"))]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    yaml_constructors: ClassVar[dict[Any, Any]] = {
        tag: yaml.SafeLoader.construct_yaml_str if str(tag).endswith(_TAGS_OF_TEXT) else construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would keep only the last of two equal keys. Compose refuses them."""
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, _ in node.value:
            if key.tag.endswith(":str") and isinstance(key.value, str):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats {key.value!r:.60}")
                seen.add(key.value)
        return node

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        if len(node.value) > _MAX_VALUES:
            raise ValueError(f"it has more than {_MAX_VALUES:,} values")


def read_document(path: Path, interpolation: Interpolation) -> ComposeFile:
    """Raises TaskError, which names the file and the key."""
    try:
        with faults_of(path):
            if (path.parent / ".env").exists():
                interpolation.defaults = read_env_file(path.parent / ".env", interpolation)
            document = yaml.load(read_text(path, MAX_BYTES), _Loader)
            return ComposeFile.model_validate(_expand(document, interpolation, itertools.count()))
    except (yaml.YAMLError, OverflowError) as error:  # The latter for "\UFFFFFFFF".
        raise TaskError(f"{path} is not valid YAML: {error}") from None
    except ValueError as error:
        raise TaskError(f"{path}: {error}") from None


def read_env_file(path: Path, interpolation: Interpolation) -> dict[str, str]:
    values: dict[str, str] = {}
    outer = interpolation.defaults
    interpolation.defaults = ChainMap(values, dict(outer))  # A line may use those above it.
    interpolation.spend(len(text := read_text(path, MAX_BYTES)))
    for row in parse_stream(io.StringIO(text)):
        if row.error or "=" in (row.key or "") or "\0" in row.original.string:
            raise TaskError(f"{path}: line {row.original.line} is not NAME=value")
        if row.key and row.value is not None:
            is_literal = row.original.string.partition("=")[2].lstrip().startswith("'")
            values[row.key] = row.value if is_literal else interpolation.expand(row.value)
    interpolation.defaults = outer
    return values


def _expand(value: object, interpolation: Interpolation, seen: Iterator[int]) -> object:
    if next(seen) > _MAX_VALUES:
        raise ValueError(f"it has more than {_MAX_VALUES:,} values")
    if isinstance(value, dict):
        return {str(key): _expand(part, interpolation, seen) for key, part in value.items()}
    if isinstance(value, list):
        return [_expand(part, interpolation, seen) for part in value]
    return interpolation.expand(value) if isinstance(value, str) else value
