"""Keep or drop the parts of plain data whose dotted names match patterns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ivalue import limits
from ivalue.api.conversion.left_out import NOT_SELECTED, Omission, Path
from ivalue.api.name_patterns import NAMES_SHOWN, NamePatterns
from ivalue.values.identity_dict import DICTS
from ivalue.values.plain_forms import step_text
from ivalue.values.tree.walker import ATOMS, PathBudget, Visit, Walker

_NOTHING = object()


class _Place(NamedTuple):
    value: Any
    prefix: str
    is_inside_match: bool


class Filter(Walker[Any]):
    """Copies containers with only, or without, what matches. A removed item of a list is None."""

    def __init__(self, base: Path, *, keeps: bool) -> None:
        super().__init__()
        self._base, self._keeps = base, keeps
        self._copies: dict[int, Any] = {}
        """Of the containers around the one being visited, which a cycle may lead back to."""
        self._met: set[int] = set()
        self._repeats, self._paths = 0, PathBudget()
        self._names: list[str] = []
        self.omissions: list[Omission] = []

    def matches(self, name: str, value: Any) -> bool:
        raise NotImplementedError

    def reason(self, value: Any) -> str:
        return NOT_SELECTED if self._keeps else "dropped"

    def apply(self, value: Any) -> Any:
        return self.run(_Place(value, "", is_inside_match=False)) if _has_names(value) else value

    def visit(self, node: _Place) -> Visit[Any]:
        source, prefix, is_inside_match = node
        self._repeats += len(source) * (id(source) in self._met)
        limits.current().check("repeats", self._repeats, "the entries of shared parts")
        self._met.add(id(source))
        is_dict = isinstance(source, DICTS)
        copy: Any = type(source)() if is_dict else []
        if not isinstance(source, tuple):
            self._copies[id(source)] = copy
        if hasattr(copy, "__dict__"):
            vars(copy).update(vars(source))
        has_match = is_inside_match or not self._keeps or not prefix
        for position, (key, child) in enumerate(source.items() if is_dict else enumerate(source)):
            name = prefix + step_text(key, position)
            is_match = self.matches(name, child) or is_inside_match
            is_wanted, start = is_match == self._keeps, len(self.omissions)
            if id(child) in self._copies:
                result = self._copies[id(child)] if is_wanted else _NOTHING
            elif _has_names(child):
                result = yield key, _Place(child, name + ".", is_match)
                result = _NOTHING if is_match and not self._keeps else result
            else:
                result = child if is_wanted else _NOTHING
                if len(self._names) < NAMES_SHOWN:
                    self._names.append(name)
            if result is _NOTHING:
                path = self._paths.charge((*self._base, *self.path, key))
                is_loss = id(child) not in self._copies
                self.omissions[start:] = [Omission(path, self.reason(child), child)] * is_loss
            has_match |= result is not _NOTHING
            if not is_dict:
                copy.append(None if result is _NOTHING else result)
            elif result is not _NOTHING:
                copy[key] = result
        self._copies.pop(id(source), None)
        if not has_match:
            return _NOTHING
        return tuple(copy) if isinstance(source, tuple) else copy


class PatternFilter(Filter):
    def __init__(self, patterns: Sequence[str], base: Path, *, keeps: bool) -> None:
        super().__init__(base, keeps=keeps)
        self.patterns = NamePatterns(patterns)

    def apply(self, value: Any) -> Any:
        return super().apply(value) if self.patterns.regexes else value

    def matches(self, name: str, value: Any) -> bool:
        return self.patterns.match(name)

    def require_matches(self) -> None:
        self.patterns.require_matches(self._names)


def _has_names(value: Any) -> bool:
    """Whether `value` is looked into. A list of numbers is kept or dropped whole."""
    if isinstance(value, list | tuple):
        return not ATOMS.issuperset(map(type, value))
    return isinstance(value, DICTS)
