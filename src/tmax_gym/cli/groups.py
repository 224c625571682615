"""Lets commands share a group of options, and the code that makes sense of it."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from tmax_gym.cli.printing import bad_parameters

Result = TypeVar("Result")


def with_groups(function: Callable[..., Result]) -> Callable[..., Result]:
    """A parameter `Annotated` with a function stands for its options, and gets its result."""
    shown: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if inspect.isfunction(group := getattr(parameter.annotation, "__metadata__", [None])[0]):
            groups[name] = group, (members := inspect.signature(group).parameters)
            shown += members.values()
        else:
            shown.append(parameter)

    @wraps(function)
    def call(**values: Any) -> Result:
        with bad_parameters():
            for name, (group, members) in groups.items():
                values[name] = group(**{member: values.pop(member) for member in members})
        return function(**values)

    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in shown]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in shown}
    return call
