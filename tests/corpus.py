"""Real files that other projects saved, from the folder that IVALUE_CORPUS names."""

import json
import os
from pathlib import Path

import pytest

CORPUS = Path(os.environ["IVALUE_CORPUS"]).resolve() if os.environ.get("IVALUE_CORPUS") else None


def entries(wanted=lambda entry: True):
    """Return the manifest's entries that are `wanted`, each with its `path`."""
    if CORPUS is None:
        return []
    manifest = json.loads((CORPUS / "manifest.json").read_text(encoding="utf-8"))
    return [entry | {"path": CORPUS / entry["file"]} for entry in manifest if wanted(entry)]


def each_entry(wanted=lambda entry: True):
    """Run the decorated test once for each `entry` that is `wanted`; skip it without a corpus."""
    return pytest.mark.parametrize(
        "entry", [pytest.param(e, id=e["file"]) for e in entries(wanted)]
    )
