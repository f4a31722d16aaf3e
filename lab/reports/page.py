"""The pieces of report.html. Every text is escaped here, so a user's name cannot become markup."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

from ...common.comparison import WAYS
from ...server.monitoring.dashboard.together import Answer

Picture = tuple[str, bytes]  # a description, for those who cannot see it, and a PNG

STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 66rem; margin: 1.5rem auto;
  padding: 0 .75rem; overflow-wrap: anywhere; }
h1 { font-size: 1.4rem; }
h2 { font-size: 1.15rem; margin-top: 2rem; }
h3 { font-size: 1rem; margin-bottom: 0; }
ul { margin-top: .2rem; padding-left: 1.2rem; }
.warning { padding: .4rem .7rem; border-left: 4px solid #b45309; background: #fff4e0; }
.pictures { display: grid; gap: 2rem; margin: 2rem 0; align-items: start;
  grid-template-columns: repeat(auto-fill, minmax(min(100%, 24rem), 1fr)); }
img { width: 100%; }
table { border-collapse: collapse; }
th, td { padding: .2rem 1.2rem .2rem 0; text-align: left; vertical-align: top; }
tr { border-bottom: 1px solid #ddd; }
th, td:not(:first-child, :last-child) { overflow-wrap: break-word; }
td:first-child { min-width: 4rem; }
.winner { font-weight: bold; background: #e7f5ea; }
.pictures p:first-child { margin-top: 0; }
.beside { margin: 1rem 0; gap: 0 2rem; }
dl { display: grid; grid-template-columns: auto minmax(0, 1fr); gap: .2rem 1.2rem; }
dt { font-weight: bold; }
dd { margin: 0; }
.scroll { overflow-x: auto; }
.sites { font-size: .875rem; }
.sites :is(th, td) { padding-right: .9rem; }
.sites :is(.ways, .pair) { white-space: nowrap; }
.sites td:nth-child(-n + 2) { min-width: 8.5rem; }
.site :first-child { font-weight: bold; }
.site :last-child, .ways { color: #555; }
.together { color: #1a7f45; font-weight: bold; }
.alone { color: #b45309; font-weight: bold; }
/* A table of many columns becomes one block for each row. */
@media (max-width: 48rem) {
  .wide, .wide :is(tbody, tr) { display: block; }
  .wide thead { display: none; }
  .wide tr { padding: .5rem .3rem; }
  .wide td { display: grid; grid-template-columns: 8rem minmax(0, 1fr); padding: 0; }
  .wide td::before { content: attr(data-label); color: #555; font-weight: normal; }
  .sites td { grid-template-columns: 5.5rem minmax(0, 1fr); padding: 0; }
  .sites .ways { display: none; }
  .sites .pair { white-space: normal; }
  :is(.site, .pair)::before { grid-row: span 2; }
  .pair :first-child::after { content: " together"; color: #555; }
  .pair :last-child::after { content: " alone"; color: #555; }
}
"""


def document(title: str, parts: Iterable[str]) -> bytes:
    lines = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>{STYLE}</style>\n<h1>{escape(title)}</h1>",
        *parts,
        "</html>\n",
    ]
    return "\n".join(lines).encode(errors="replace")


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def paragraph(text: str, *, warning: bool = False) -> str:
    opening = '<p class="warning">' if warning else "<p>"
    return f"{opening}{escape(text)}</p>"


def terms(pairs: Iterable[tuple[str, str]]) -> str:
    return "\n".join(["<dl>", *(f"<dt>{escape(a)}<dd>{escape(b)}" for a, b in pairs), "</dl>"])


def lists(sections: Iterable[tuple[str, Sequence[str]]]) -> str:
    return "\n".join(
        f"<h3>{escape(name)}</h3><ul>{''.join(f'<li>{escape(line)}' for line in lines)}</ul>"
        for name, lines in sections
    )


def _image(picture: Picture) -> str:
    text, png = escape(picture[0]), base64.b64encode(picture[1]).decode()
    return f'<img alt="{text}" src="data:image/png;base64,{png}">'


def gallery(pictures: Iterable[Picture]) -> str:
    return "\n".join(['<div class="pictures">', *map(_image, pictures), "</div>"])


def beside(paragraphs: Iterable[str], picture: Picture) -> str:
    opening = '<div class="pictures beside"><div>'
    return "\n".join([opening, *paragraphs, "</div>", _image(picture), "</div>"])


def table(rows: Sequence[Sequence[object]], winners: Sequence[int] = ()) -> str:
    """The first row is the header. `winners` are places among the others."""
    header, *body = ([escape(str(cell)) for cell in row] for row in rows)
    lines = ['<table class="wide">' if len(header) > 3 else "<table>"]
    lines += ["<thead><tr>" + "".join(f"<th>{name}" for name in header), "<tbody>"]
    for place, row in enumerate(body):
        cells = (f'<td data-label="{name}">{cell}' for name, cell in zip(header, row, strict=True))
        lines.append(('<tr class="winner">' if place in winners else "<tr>") + "".join(cells))
    return "\n".join([*lines, "</table>"])


def sites_table(answer: Answer) -> str:
    """A site's row has two lines: together, and alone."""

    def cell(label: str, *lines: str, look: str = "") -> str:
        content = "".join(f"<div>{escape(line)}</div>" for line in lines)
        return f'<td data-label="{escape(label)}" class="{look}">{content}'

    header = "site", "verdict", "model", *answer.metrics
    lines = ['<div class="scroll"><table class="wide sites">']
    lines += ["<thead><tr>" + "".join(f"<th>{escape(name)}" for name in header), "<tbody>"]
    for row in answer.rows:
        scores = zip(answer.metrics, row.scores, strict=True)
        cells = [
            cell("site", row.site, row.size, look="site"),
            cell("verdict", row.verdict, look=row.firm),
            cell("model", *WAYS, look="ways"),
            *(cell(title, *pair, look="pair") for title, pair in scores),
        ]
        lines.append("<tr>" + "".join(cells))
    return "\n".join([*lines, "</table></div>"])
