"""Writing result tables as LaTeX and as Markdown, with special characters in names escaped."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

from ...common.text import replace_controls
from .paper_table import PaperTable, TableCell

# Only a document's class defines the counter `table`. Without one, the file opens a document.
LATEX_START = r"""% Use \input{summary.tex} in a paper, or compile this file alone.
\ifcsname c@table\endcsname \def\finishsummary{}\else
  \documentclass{article}\usepackage{graphicx}
  \def\finishsummary{\end{document}}\begin{document}\fi
"""
LATEX_TABLE = r"""\begin{table}[htbp]
\providecommand{\toprule}{\hline}\providecommand{\midrule}{\hline}
\providecommand{\bottomrule}{\hline}
\centering\small\setlength{\tabcolsep}{4pt}
\caption{%s}
\label{%s}
\medskip
\sbox0{\begin{tabular}{l%s}
\toprule
%s
\bottomrule
\end{tabular}}
%% If graphicx is loaded, a table that is wider than the text is scaled down.
\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi
\usebox0
\end{table}
"""
LATEX_SYMBOLS = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After \\ these would be read as its arguments.
    **{char: f"${char}$" for char in "<>|"},
    "\\": r"$\backslash$",
    "^": r"\^{}",
    "~": r"\~{}",
    "±": r"$\pm$",
    "²": "$^2$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MICRO SIGN}": r"$\mu$",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
}
LATEX_GREEK = re.compile(
    "GREEK (?:SMALL LETTER (?!OMICRON|FINAL)([A-Z]+)"
    "|CAPITAL LETTER (GAMMA|DELTA|THETA|LAMDA|XI|PI|SIGMA|UPSILON|PHI|PSI|OMEGA))"
)
LATEX_LETTERS = "áàâäãåæçčćéèêëěíìîïłñńňóòôöõøőřšśßúùûüůűýžźż"  # pdflatex's default font has these.


def to_latex(tables: Iterable[PaperTable], folder_name: str) -> str:
    """Return the content of summary.tex.

    A table's label has the folder's name, so that one paper can include several such files.
    """
    prefix = re.sub("[^A-Za-z0-9]+", "-", folder_name)
    texts = (_latex_table(table, f"tab:{prefix}-{table.name}") for table in tables)
    return "\n".join([LATEX_START, *texts, "\\finishsummary\n"])


def _latex_table(table: PaperTable, label: str) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    width = len(table.header)
    titles = zip(*table.header, strict=True)
    lines = [line(map(_escape_latex, texts)) for texts in titles if any(texts)]
    for heading, rows in table.blocks.items():
        lines.append(r"\midrule")
        if heading:
            lines.append(rf"\multicolumn{{{width}}}{{l}}{{\textit{{{_escape_latex(heading)}}}}} \\")
        lines += [line(_cells(row, _escape_latex, r"\textbf{\boldmath %s}")) for row in rows]
    return LATEX_TABLE % (_escape_latex(table.caption), label, "r" * (width - 1), "\n".join(lines))


def _escape_latex(text: str) -> str:
    return "".join(map(_latex_character, unicodedata.normalize("NFC", replace_controls(text))))


def _latex_character(char: str) -> str:
    """Return the LaTeX code for a character, or for its Unicode number if pdflatex lacks it."""
    if char in LATEX_SYMBOLS:
        return LATEX_SYMBOLS[char]
    if char.isascii() or char.lower() in LATEX_LETTERS:
        return char
    if greek := LATEX_GREEK.fullmatch(unicodedata.name(char, "")):
        name = greek[1].lower() if greek[1] else greek[2].capitalize()
        return f"$\\{name.replace('amda', 'ambda')}$"
    return f"(U+{ord(char):04X})"


def to_markdown(tables: Iterable[PaperTable]) -> str:
    """Return the content of summary.md."""
    return "\n".join(map(_markdown_table, tables))


def _markdown_table(table: PaperTable) -> str:
    others = len(table.header) - 1
    lines = [
        [_escape_markdown(" ".join(title).strip()) for title in table.header],
        ["---", *["---:"] * others],
    ]
    for heading, rows in table.blocks.items():
        if heading:
            lines.append([f"*{_escape_markdown(heading)}*", *[""] * others])
        lines += [_cells(row, _escape_markdown, "**%s**") for row in rows]
    text = "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
    return f"{text}\n{_escape_markdown(table.caption)}\n"


def _escape_markdown(text: str) -> str:
    # An underscore inside a word, as in server_lr, is no markup.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", replace_controls(text))


def _cells(row: Sequence[TableCell], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold % escape(entry.text) if entry.is_bold else escape(entry.text) for entry in row]
