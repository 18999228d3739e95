"""Match dotted names against the patterns of `select` and `drop`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import translate

from ivalue.errors import UsageError, brief, describe

NAMES_SHOWN = 6


class NamePatterns:
    """A pattern is that of a shell, and matches a whole dotted name or that of a part above it."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.regexes = {pattern: _regex(pattern) for pattern in patterns}
        self.unmatched = list(self.regexes)

    def match(self, name: str) -> bool:
        found = [pattern for pattern, regex in self.regexes.items() if regex.match(name)]
        if found and self.unmatched:
            self.unmatched = [pattern for pattern in self.unmatched if pattern not in found]
        return bool(found)

    def require_matches(self, names: Sequence[str]) -> None:
        """Raise if a pattern has matched nothing, and show some of the `names` that there are."""
        if self.unmatched:
            raise no_match(f"no name matches {brief(self.unmatched[0])}", names)


def listed(option: str, names: str | Iterable[str]) -> list[str]:
    """Return the value of an option that takes one name or several."""
    found = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not all(isinstance(name, str) for name in found):
        raise UsageError(f"{option} must be a name or several names, got {describe(names)}")
    return found


def has_wildcard(pattern: str) -> bool:
    return not {"*", "?", "["}.isdisjoint(pattern)


def no_match(message: str, names: Sequence[str]) -> UsageError:
    shown = ", ".join(map(brief, names[:NAMES_SHOWN])) or "none"
    return UsageError(f"{message}; the first names are {shown}")


def _regex(pattern: str) -> re.Pattern[str]:
    pattern = pattern.removesuffix(".")
    literal = re.escape(pattern) + r"(?:\.|\Z)"  # a name may have brackets of its own
    return re.compile("|".join([literal, translate(pattern), translate(pattern + ".*")]))
