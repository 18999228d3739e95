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


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {
        re.sub(r"\]\(.*?\)|[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#:\s]*)(?:#([^)]*))?\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)
