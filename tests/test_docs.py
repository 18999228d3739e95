"""The manual's samples run, and print what it shows.

The pages in `TRANSCRIPTS` run in this process, a section at a time, among the files of
`manual_files`. The Python of each other page runs in a process of its own, in an empty folder.
"""

import doctest
import io
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from ivalue.cli import main
from tests import manual_files
from tests.storage.server import Server

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TRANSCRIPTS = [ROOT / "README.md", ROOT / "docs/guide.md", ROOT / "docs/command-line.md"]
SITE = "https://example.org"  # stands for a server on loopback
BLOCK = re.compile(r"(?ms)^```(console|python)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?")
COMMAND = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)")


def sections(page):
    for text in re.split(r"(?m)^(?=## )", page.read_text(encoding="utf-8")):
        if BLOCK.search(text):
            yield pytest.param(text, id=f"{page.name}: {text.splitlines()[0].lstrip('# ')}")


class Session:
    """Runs commands and Python as a reader would, and returns what they print."""

    def __init__(self, url):
        self.url, self.names, self.status = url, {}, None

    def run(self, language, text):
        text = text.replace(SITE, self.url)
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            if language == "python":
                exec(text, self.names)
            elif text == "echo $?":
                print(self.status)
            else:
                program, *arguments = shlex.split(text.replace("\\\n", ""))
                assert program == "ivalue", "other commands belong in a block of sh"
                self.status = main(arguments)
        return output.getvalue().replace(self.url, SITE)


def agrees(shown, printed):
    """A page may leave text out with `...`. Late decimals and their padding vary by machine."""
    shown = re.sub(r"(\.\d{4})\d+( +(?=[],]))?", r"\1...", shown)
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    manual_files.write_all(folder)
    return folder


@pytest.fixture
def session(files, tmp_path, monkeypatch):
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    name = "tiny-gpt/model.safetensors"
    with Server({name: (files / name).read_bytes()}) as server:
        yield Session(server.url)


@pytest.mark.parametrize("section", [each for page in TRANSCRIPTS for each in sections(page)])
def test_transcripts_are_real(section, session):
    blocks = BLOCK.findall(section)
    if any("old.pt2" in text for _, text, _ in blocks) and not Path("old.pt2").exists():
        pytest.skip("IVALUE_CASES is not set")
    for language, text, output in blocks:
        for step, shown in COMMAND.findall(text) if language == "console" else [(text, output)]:
            printed = session.run(language, step)
            assert agrees(shown, printed), f"{step}\nprints\n{printed}"


def samples(page):
    """Return the page with all but its Python blanked out, so that line numbers hold."""
    text = page.read_text(encoding="utf-8")
    pieces = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```)", text)
    return "".join(piece if at % 2 else "\n" * piece.count("\n") for at, piece in enumerate(pieces))


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p not in TRANSCRIPTS and samples(p).strip()], ids=lambda p: p.name
)
def test_samples_print_what_the_page_shows(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script = tmp_path / "samples.py"
    script.write_text(samples(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # Each printed line stands in the page, in order, as a line of its own or as a comment.
    lines = iter(page.read_text(encoding="utf-8").splitlines())
    for printed in done.stdout.splitlines():
        assert any(line == printed or line.endswith(f"# {printed}") for line in lines), printed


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
