"""What `ivalue inspect` shows of a script module beside its tree. None of its code runs."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

from ivalue.errors import Error
from ivalue.formats.reading import Reading
from ivalue.formats.zip.archive import Archive
from ivalue.runtime.module import ScriptModule
from ivalue.runtime.needs import needs_of
from ivalue.script.loading import load_module

_WIDTH, _MOST_NAMES, _LONGEST_LINE = 100, 400, 1000


def summarize(archive: Archive, reading: Reading) -> tuple[ScriptModule, dict[str, Any]]:
    """Return the module, and facts about it that JSON can hold."""
    module = load_module(archive, reading, run_code=False)
    needs = needs_of(module)
    return module, {
        "version": archive.version,
        "methods": [_signature(module, name) for name in module.method_names()],
        "changed_attributes": needs.changed,
        "operators": needs.operators,
        "missing": needs.missing,
        "unreadable_methods": needs.faults,
        "extra_files": {name: len(content) for name, content in module.extra_files.items()},
    }


def _signature(module: ScriptModule, name: str) -> str:
    try:
        return module.get_method(name).signature
    except Error:  # it is listed among the unreadable ones, with the reason
        return f"{name}(...)"


def lines(facts: dict[str, Any]) -> Iterator[str]:
    """Yield the facts as text."""
    yield "methods:" if facts["methods"] else "no methods"
    yield from (f"  {signature[:_LONGEST_LINE]}" for signature in facts["methods"][:_MOST_NAMES])
    yield from _listed("attributes that calls change", facts["changed_attributes"])
    yield from _listed("operators needed", facts["operators"])
    yield from _listed("missing on NumPy", facts["missing"])
    if facts["extra_files"]:
        yield from _listed("extra files", list(facts["extra_files"]))
    for fault in facts["unreadable_methods"][:_MOST_NAMES]:
        yield from f"cannot be read: {fault[:_LONGEST_LINE]}".splitlines()
    yield ""


def _listed(title: str, names: list[str]) -> Iterator[str]:
    yield f"{title} ({len(names):,}):" if names else f"{title}: none"
    shown = [name[:200] for name in names[:_MOST_NAMES]] + ["..."] * (len(names) > _MOST_NAMES)
    yield from textwrap.wrap(
        ", ".join(shown),
        _WIDTH,
        initial_indent="  ",
        subsequent_indent="  ",
        break_long_words=False,
    )
