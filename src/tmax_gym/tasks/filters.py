"""Chooses tasks by their columns: `domain=security`, `passrate<0.5`, `task_id=task_0001*`."""

import difflib
import fnmatch
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tmax_gym.tasks.entries import NAMESPACE, Entry
from tmax_gym.tasks.findings import PROVED_LEAK, VERDICT_COLUMNS

Where = str | Sequence[str] | Mapping[str, Any] | None
_CONDITION = re.compile(r"\s*([^=!<>]+?)\s*(==?|!=|<=?|>=?)\s*(.*?)\s*", re.DOTALL)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SAME = {"yes": "true", "no": "false", "none": "", "null": ""}


def matching(entries: Sequence[Entry], where: Where) -> list[Entry]:
    """Those that meet every condition. Raises ValueError for one that makes no sense."""
    chosen = list(entries)
    for name, sign, wanted in _conditions(where):
        column = find_column(entries, name)
        test = _test(sign, wanted, is_exact=column == "task_id")
        chosen = [entry for entry in chosen if test(entry.columns.get(column))]
    return chosen


def asks_for_leaks(where: Where) -> bool:
    """A condition that merely lets them through, such as verdict!=ambiguous, does not."""
    return any(
        plain(name) == PROVED_LEAK
        or (plain(name).endswith("verdict") and "answer_leak" in map(plain, wanted))
        for name, sign, wanted in _conditions(where)
        if sign in ("=", "==")
    )


def asks_for_verdicts(where: Where, columns: Iterable[str] = ()) -> bool:
    names = [*columns, *(name for name, _, _ in _conditions(where))]
    return not VERDICT_COLUMNS.isdisjoint(map(plain, names))


def find_column(entries: Sequence[Entry], name: str) -> str:
    """In any letter case. Raises ValueError if no task has it, since that is likely a slip."""
    if not entries or name == PROVED_LEAK or any(name in entry.columns for entry in entries):
        return name
    known = {plain(column): column for entry in entries for column in entry.columns}
    if plain(name) not in known:
        if plain(name) in ("verdict", "audit_verdict"):
            raise ValueError("no task has a verdict. `tmax-gym audit SOURCE` gives them one")
        nearest = difflib.get_close_matches(name, known.values(), 8, cutoff=0)
        raise ValueError(f"no task has a column {name!r}. The nearest are: {', '.join(nearest)}")
    return known[plain(name)]


def plain(value: object) -> str:
    """So that `Data Science`, `data-science` and `data_science` are one value."""
    text = str(value).strip().lower().replace(" ", "_").replace("-", "_")
    return _SAME.get(text, text)


def _conditions(where: Where) -> Iterable[tuple[str, str, Sequence[object]]]:
    if isinstance(where, Mapping):
        return [(column, "=", _as_list(wanted)) for column, wanted in where.items()]
    conditions = []
    for text in [where] if isinstance(where, str) else where or ():
        if not (isinstance(text, str) and (found := _CONDITION.fullmatch(text))):
            raise ValueError(f"{text!r} is no condition, such as domain=security or passrate<0.5")
        if re.search("[=<>]", found[3]) and found[3][0] not in "\"'":
            raise ValueError(f"{text!r} is no condition. Give each by itself, or quote the value")
        values = [value.strip().strip("\"'") for value in found[3].split(",")]
        whole = [found[3]] * (len(values) > 1 and found[2] not in _ORDERS)
        conditions.append((found[1], found[2], values + whole))
    return conditions


def _test(sign: str, wanted: Sequence[object], is_exact: bool) -> Callable[[object], bool]:
    if sign in _ORDERS:
        if len(wanted) > 1 or (bound := _number(wanted[0])) is None:
            raise ValueError(f"{sign} needs a number, not {','.join(map(str, wanted))!r}")
        return lambda value: (n := _number(value)) is not None and _ORDERS[sign](n, bound)
    tidy = (lambda value: str(value).removeprefix(NAMESPACE)) if is_exact else plain
    texts, numbers = set(map(tidy, wanted)), set(map(_number, () if is_exact else wanted)) - {None}
    patterns = [text for text in texts if "*" in text]

    def is_wanted(value: object) -> bool:
        return (
            (text := tidy(value)) in texts
            or (bool(numbers) and _number(value) in numbers)
            or any(fnmatch.fnmatchcase(text, pattern) for pattern in patterns)
        )

    return lambda value: any(map(is_wanted, _as_list(value))) != (sign == "!=")


def _as_list(value: object) -> list[object]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
