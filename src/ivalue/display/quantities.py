"""Sizes and counts as text."""

from __future__ import annotations


def byte_text(count: int) -> str:
    """Write a size with three significant digits: "512 B", "1.25 GB"."""
    for power, unit in enumerate(("B", "kB", "MB", "GB", "TB", "PB")):
        if count < 999.5 * 1000**power:
            return f"{count / 1000**power:.3g} {unit}"
    return "over 1 EB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
