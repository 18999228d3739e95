"""Sizes of files, and the way the commands spell them."""

from __future__ import annotations

import os


def size_on_disk(path: str) -> int:
    """Return the size of a file, or of the files in a folder; 0 for what cannot be read."""
    try:
        if not os.path.isdir(path):
            return os.path.getsize(path)
        files = (os.path.join(top, name) for top, _, names in os.walk(path) for name in names)
        return sum(map(os.path.getsize, filter(os.path.isfile, files)))
    except (OSError, ValueError):
        return 0


def byte_text(count: int) -> str:
    """Spell a size with three significant digits: "512 B", "1.25 GB"."""
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB", "PB")):
        if count < 999.5 * 1000**power:
            return f"{count / 1000**power:.3g} {unit}"
    return "over 1 EB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
