"""Change the names of tensors by regular expressions."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ivalue.api.conversion.left_out import TensorFinder
from ivalue.api.name_patterns import no_match
from ivalue.errors import UnsupportedValueError, UsageError, brief, describe
from ivalue.values.identity_dict import DICTS
from ivalue.values.tree.structure import contents

Renames = Mapping[str, str] | Iterable[tuple[str, str]]


class Rule(NamedTuple):
    regex: re.Pattern[str]
    text: str
    message: str
    """What to say if it matches no name."""


def rules(prefixes: Iterable[str], renames: Renames) -> list[Rule]:
    """Return the checked rules that strip `prefixes` and then make the `renames`."""
    found = [
        Rule(re.compile("^" + re.escape(prefix)), "", f"no name starts with {brief(prefix)}")
        for prefix in prefixes
    ]
    for pair in renames.items() if isinstance(renames, Mapping) else renames:
        if isinstance(pair, str) or len(pair) != 2:
            raise UsageError(f"rename must map patterns to their new text, got {describe(renames)}")
        pattern, text = pair
        try:
            (regex := re.compile(pattern)).sub(text, "")
        except (re.error, IndexError, TypeError) as error:
            raise UsageError(f"cannot rename {brief(pattern)} to {brief(text)}: {error}") from None
        found.append(Rule(regex, text, f"no name matches {brief(pattern)}"))
    return found


def rename(value: Any, in_order: list[Rule]) -> None:
    """Change, in place, the keys of each dict in `value` that holds tensors."""
    if not in_order:
        return
    finder = TensorFinder()
    dicts = [
        node
        for node in contents(value)
        if isinstance(node, DICTS) and (node is value or finder.run(node))
    ]
    for rule in in_order:
        names = [key for node in dicts for key in node if isinstance(key, str)]
        if not any(map(rule.regex.search, names)):
            raise no_match(rule.message, names)

        for node in dicts:
            _rename_keys(node, rule)


def _rename_keys(named: Any, rule: Rule) -> None:
    entries = list(named.items())
    origins: dict[str, str] = {}
    named.clear()
    for old, value in entries:
        new = rule.regex.sub(rule.text, old) if isinstance(old, str) else old
        if new in named:
            raise UnsupportedValueError(
                f"{brief(origins[new])} and {brief(old)} would both be named {brief(new)}"
            )
        named[new] = value
        if isinstance(new, str):
            origins[new] = old
    versions = getattr(named, "_metadata", None)
    if isinstance(versions, dict):  # keyed by the names of modules, with no dot at the end
        named._metadata = OrderedDict(
            (rule.regex.sub(rule.text, key + ".").removesuffix(".") if key else key, version)
            for key, version in versions.items()
            if isinstance(key, str)
        )
