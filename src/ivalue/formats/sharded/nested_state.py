"""Give the flat entries of a distributed checkpoint the shape of the state that was saved."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from ivalue import limits
from ivalue.errors import Error, FormatError, brief


class _Branch(dict[str | int, Any]):
    """A container that is being rebuilt, unlike a dict that was saved as one value."""


def nested(values: Mapping[str, Any], paths: Mapping[str, Any]) -> dict[Any, Any]:
    """Put each value where its path says. Keys were saved as text, and indices as numbers."""
    root = _Branch()
    branches: list[tuple[_Branch, str | int]] = []
    for name, value in values.items():
        path = paths.get(name, (name,))
        if not (isinstance(path, tuple | list) and path and all(map(_is_step, path))):
            raise FormatError(f"expected a path in the metadata, got {brief(path)}").at(name)
        limits.current().check("depth", len(path), "the nesting of the value")
        branch = root
        for step in path[:-1]:
            if step not in branch:
                branch[step] = _Branch()
                branches.append((branch, step))
            if not isinstance(branch := branch[step], _Branch):
                break
        if not isinstance(branch, _Branch) or path[-1] in branch:
            raise FormatError("two entries have one place in the saved state").at(name)
        branch[path[-1]] = value
    gaps = 0
    for parent, step in reversed(branches):
        branch = parent[step]
        numbers = [key for key in branch if isinstance(key, int)]
        if len(numbers) < len(branch):
            parent[step] = _with_parameter_ids(dict(branch))
            continue
        gaps += max(numbers) + 1 - len(numbers)  # torch leaves out the empty dicts in a list
        limits.current().check("repeats", gaps, "the number of gaps in lists")
        parent[step] = [branch.get(at) for at in range(max(numbers) + 1)]
    return _with_parameter_ids(dict(root))


def _is_step(step: object) -> bool:
    return type(step) is str or (type(step) is int and step >= 0)


def _with_parameter_ids(branch: dict[Any, Any]) -> dict[Any, Any]:
    """Make the keys of an optimizer's state the numbers again by which its groups refer to them."""
    state, groups = branch.get("state"), branch.get("param_groups")
    if type(state) is dict and type(groups) is list:
        listed = (group.get("params") for group in groups if type(group) is dict)
        ids = {
            str(number): number
            for numbers in listed
            if type(numbers) is list
            for number in numbers
            if type(number) is int and 0 <= number < 2**63 and number not in state
        }
        branch["state"] = {ids.get(key, key): held for key, held in state.items()}
    return branch


def merged(state: Any, extra: Any, depth: int = 0) -> Any:
    """Return `state` with what a library saved beside it, which may fill its dicts and lists."""
    limits.current().check("type_depth", depth, "the nesting that two files have in common")
    if state is None:
        return extra
    if type(state) is dict and isinstance(extra, dict):
        entries = dict(state)
        for key, held in extra.items():
            if type(key) is int and key.bit_length() < 64 and key not in entries:
                entries[key] = entries.pop(str(key), None)  # it was saved as text
            try:
                entries[key] = merged(entries.get(key), held, depth + 1)
            except Error as error:
                raise error.at(key) from None
        return entries
    if type(state) is list and type(extra) is list:
        return [merged(ours, theirs, depth + 1) for ours, theirs in zip_longest(state, extra)]
    if extra is None or (type(extra) in (dict, list) and not extra):
        return state
    if type(state) in (int, float, str, bool) and type(extra) is type(state) and extra == state:
        return state
    raise FormatError("the distributed checkpoint and the file beside it both hold a value")
