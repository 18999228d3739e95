"""Every Python sample in the manual runs: a page at a time, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    """Return the page with all but its Python blanked out, so that line numbers hold."""
    text = page.read_text(encoding="utf-8")
    pieces = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```)", text)
    return "".join(piece if at % 2 else "\n" * piece.count("\n") for at, piece in enumerate(pieces))


@pytest.mark.parametrize("page", [p for p in PAGES if samples(p).strip()], ids=lambda p: p.name)
def test_samples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = tmp_path / "samples.py"
    script.write_text(samples(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:\s]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
