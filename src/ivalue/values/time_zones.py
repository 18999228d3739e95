"""Time zones by the names that files and messages give."""

from __future__ import annotations

from datetime import tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

_listed = cache(available_timezones)


def find_zone(key: str) -> tzinfo | None:
    """Return a zone that the system lists. Any other key could name a file or a module."""
    return ZoneInfo(key) if key in _listed() else None
