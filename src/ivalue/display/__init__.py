"""How results are shown to people: sizes as text, and trees as HTML."""

from collections.abc import Callable

summary_html: Callable[[object], str]
"""Shows a value as its summary. That takes every layer, so the root package supplies it."""
