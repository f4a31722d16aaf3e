"""The ways in which people write numbers, missing values and names in the cells of a table.

The regular expressions work both in Python's `re` and in Arrow. This module imports nothing
heavy, so any part of fedloom can use it.
"""

import re
import unicodedata
from dataclasses import dataclass

# A soft hyphen, zero-width spaces, direction marks and the byte-order mark, among others.
INVISIBLE_CHARACTERS = "\x00\u00ad\u200b\u200e\u200f\u2060\ufeff"
_DELETE_INVISIBLE = dict.fromkeys(map(ord, INVISIBLE_CHARACTERS))

# The texts that stand for a missing value, as `normalize_key` returns them.
MISSING_MARKERS = frozenset(
    {"", "?", "??", ".", "..", "-", "--", "---", "\u2013", "\u2014", "\u2212"}
    | {"na", "n/a", "n.a.", "n.a", "n. a.", "#n/a", "#na", "<na>", "#nv", "#n/d", "(blank)"}
    | {"nan", "-nan", "+nan", "null", "(null)", "<null>", "\\n"}
)
INFINITY_PATTERN = "^[-+\u2212]?(inf|infinity|\u221e)$"

# `workbook_loader.py` puts this text in a cell whose formula was saved without its result.
UNCALCULATED_FORMULA = "#FORMULA!"
SPREADSHEET_ERROR_PATTERN = (
    r"^#(div/0!|value!|ref!|null!|name\?|num!|spill!|calc!|error!|formula!|wert!|###+)$"
)

# Spaces and apostrophes. Unlike "." and ",", inside a number they can only separate thousands.
THOUSANDS_SEPARATORS = " \u00a0\u2009\u202f'\u2019"
_SIGN = "[-+\u2212\u2013]?"
_EXPONENT = "([eE][-+\u2212]?[0-9]+)?"


def _number_pattern(decimal_mark: str, thousands_mark: str) -> str:
    """Return a regular expression for numbers with this decimal mark and thousands separator."""
    fraction = f"[{decimal_mark}][0-9]+"
    ungrouped = f"([0-9]+({fraction}|[.])?|{fraction}){_EXPONENT}"
    groups = f"([{thousands_mark}][0-9]{{3}})+|([{THOUSANDS_SEPARATORS}][0-9]{{3}})+"
    grouped = f"[1-9][0-9]{{0,2}}({groups})"
    if thousands_mark == ",":
        grouped += "|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}"  # Indian grouping, as in 1,23,456.
    return f"^{_SIGN}({ungrouped}|({grouped})({fraction})?)$"


# The pattern of a number for each decimal mark. 12 matches both with the same value. 1,234 also
# matches both, but with different values, so it is ambiguous.
NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
AMBIGUOUS_NUMBER_PATTERN = f"^{_SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"
_ANY_NUMBER = re.compile("|".join(NUMBER_PATTERNS.values()))
# A number as a program writes it, with a decimal point and no thousands separators.
PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
# A number with symbols, as in <5, $5 and 12%. The two groups hold the number's sign and digits.
SYMBOL_PATTERN = "^(?:[<>≤≥]=? ?)?([-+]?)(?:[$€£¥] ?)?(-?[.,]?[0-9](?:[0-9.,' ]*[0-9])?) ?[$€£¥%]?$"


@dataclass(frozen=True)
class CellRule:
    """How the cells of one column are read, where that differs from the default.

    Attributes:
        missing: Further numbers and words that stand for a missing value.
        not_missing: Markers for a missing value, such as NA, that are ordinary words here.
        drop_symbols: Whether <5, $5 and 5% are all read as the number 5.
        as_written: Whether a code such as 071 or 310.10 is a word, and so differs from 71 or 310.1.
    """

    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    drop_symbols: bool = False
    as_written: bool = False


def normalize_key(text: str) -> str:
    """Return the form in which column names and words are compared.

    Texts that differ only in letter case, spacing, Unicode form or invisible characters get the
    same key.
    """
    text = unicodedata.normalize("NFKC", text.translate(_DELETE_INVISIBLE))
    return " ".join(unicodedata.normalize("NFKC", text.casefold()).split())


def is_missing_marker(cell: str) -> bool:
    """Return whether a cell's text stands for a missing value by default."""
    return normalize_key(cell) in MISSING_MARKERS


def is_number(cell: str) -> bool:
    """Return whether a cell's text is a number, with either a decimal point or a decimal comma."""
    return _ANY_NUMBER.match(cell.strip()) is not None


def is_word(cell: str) -> bool:
    """Return whether a cell's text is neither a number nor a marker for a missing value."""
    return not is_number(cell) and not is_missing_marker(cell)


def is_word_except_none(cell: str) -> bool:
    """Return whether a cell is a word other than "none", which among numbers means missing."""
    return is_word(cell) and normalize_key(cell) != "none"


def implied_decimal_marks(cell: str) -> set[str]:
    """Return the one decimal mark with which a cell is a number, or an empty set.

    For example, both 1,5 and 1.234.567 imply the decimal comma, and 12 implies nothing.
    """
    marks = {mark for mark, pattern in NUMBER_PATTERNS.items() if re.match(pattern, cell.strip())}
    return marks if len(marks) == 1 else set()


def number_to_text(number: float) -> str:
    """Return the shortest text for a number, without a trailing ".0" or a negative zero."""
    return repr(float(number) + 0.0).removesuffix(".0")


def without_decimal_point(number: str) -> str:
    """Rewrite a number such as 1.234 as 1234e-3.

    This is for a cell that the file stores as a number, and not as text. Written as 1.234, it could
    be misread as 1234, or be taken as evidence that the file's text cells use a decimal point.
    """
    digits, _, exponent = number.partition("e")
    whole, _, fraction = digits.partition(".")
    return f"{whole}{fraction}e{int(exponent or 0) - len(fraction)}" if fraction else number
