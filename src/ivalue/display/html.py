"""One folding tree in HTML, for all that a notebook shows.

It needs no script. It takes its text colour from the page and its other colours are translucent,
so it suits light and dark themes. Every text is escaped here, so callers pass names as they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import Literal, NamedTuple

from ivalue.errors import printable

Tone = Literal["plain", "muted", "good", "warning", "bad"]

MOST_LINES = 2000
_DEEPEST, _LONGEST_TEXT = 40, 1000

_STYLE = """
.ivalue{font:13px/1.6 ui-monospace,Menlo,Consolas,monospace;max-width:80em;text-align:left}
.ivalue .iv-title{font-weight:bold;border-bottom:1px solid #8886;margin-bottom:.3em}
.ivalue .iv-notes{border-top:1px solid #8886;margin-top:.3em;padding-top:.3em;opacity:.8}
.ivalue .iv-title+.iv-notes{border:0;margin:0}
.ivalue .iv-line{display:flex;align-items:baseline;gap:1em;padding:0 .3em 0 1.3em;border-radius:3px}
.ivalue .iv-line:hover{background:#8882}
.ivalue .iv-line,.ivalue .iv-title,.ivalue .iv-notes{overflow-wrap:anywhere}
.ivalue summary{cursor:pointer;list-style:none;position:relative}
.ivalue summary::-webkit-details-marker{display:none}
.ivalue summary::before{content:"\\25b8";position:absolute;left:.3em;opacity:.6}
.ivalue details[open]>summary::before{content:"\\25be"}
.ivalue details>div{margin-left:.55em;padding-left:.5em;border-left:1px solid #8884}
.ivalue .iv-label{flex:none;max-width:55%}
.ivalue .iv-detail{flex:1;opacity:.72}
.ivalue .iv-figure{flex:none;min-width:4.5em;text-align:right}
.ivalue .iv-bar{flex:none;width:8em;height:.7em;background:#8882;border-radius:2px;overflow:hidden}
.ivalue .iv-bar>span{display:block;height:100%;background:#3b8eea}
.ivalue svg{flex:none;width:6em;height:1.2em;align-self:center;fill:#3b8eeab0}
.ivalue .iv-muted{font-style:italic}
.ivalue .iv-good{background:#2da44e30}
.ivalue .iv-warning{background:#e0a00038}
.ivalue .iv-bad{background:#f0404038}
""".replace("\n", "")


class Line(NamedTuple):
    """One row. The rows that follow it at a greater depth fold under it."""

    depth: int
    label: str
    detail: str = ""
    figure: str = ""
    """Stands at the right, beside the bar."""
    share: float | None = None
    """How much of the bar is filled, from 0 to 1."""
    histogram: Sequence[int] = ()
    tone: Tone = "plain"
    is_open: bool = True


def tree_html(
    title: str, lines: Sequence[Line], notes: Iterable[str] = (), tone: Tone = "plain"
) -> str:
    """Return a title, a tree given parents first, and lines of text below it."""
    if len(lines) > MOST_LINES:
        rest = Line(0, f"... {len(lines) - MOST_LINES:,} more lines", tone="muted")
        lines = [*lines[:MOST_LINES], rest]
    footer = "".join(f"<div>{_text(note)}</div>" for note in notes)
    # Without those two classes, a notebook would typeset a name between dollar signs.
    return (
        f'<div class="ivalue tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>'
        f'<div class="iv-title iv-{tone}">{_text(title)}</div>{"".join(_tree(lines))}'
        + f'<div class="iv-notes">{footer}</div>' * bool(footer)
        + "</div>"
    )


def _tree(lines: Sequence[Line]) -> Iterator[str]:
    depths = [min(line.depth, _DEEPEST) for line in lines]
    around: list[int] = []
    for line, depth, following in zip(lines, depths, [*depths[1:], -1], strict=False):
        row = f'class="iv-line iv-{line.tone}">{"".join(_cells(line))}'
        if following > depth:
            around.append(depth)
            yield f"<details{' open' * line.is_open}><summary {row}</summary><div>"
        else:
            yield f"<div {row}</div>"
        while around and following <= around[-1]:
            around.pop()
            yield "</div></details>"


def _cells(line: Line) -> Iterator[str]:
    # The spaces keep the cells apart where a viewer strips the style.
    if line.label:
        yield f'<span class="iv-label">{_text(line.label)}</span> '
    yield f'<span class="iv-detail">{_text(line.detail)}</span> '
    if any(line.histogram):
        yield _histogram(line.histogram)
    if line.figure:
        yield f'<span class="iv-figure">{_text(line.figure)}</span>'
    if line.share is not None:
        percent = min(max(100 * line.share, 1), 100) if line.share > 0 else 0
        yield f'<span class="iv-bar"><span style="width:{percent:.3g}%"></span></span>'


def _histogram(counts: Sequence[int]) -> str:
    tallest = max(counts)
    # A bin with anything in it stays visible: outliers are what one looks for.
    heights = (max(round(20 * count / tallest), 1) if count else 0 for count in counts)
    steps = "".join(f"V{20 - height}h1" for height in heights)
    frame = f'viewBox="0 0 {len(counts)} 20" preserveAspectRatio="none"'
    return f'<svg {frame}><path d="M0 20{steps}V20z"/></svg>'


def _text(text: str) -> str:
    return escape(printable(text[:_LONGEST_TEXT])) + "..." * (len(text) > _LONGEST_TEXT)
