"""How people write numbers and missing values. The patterns suit both `re` and Arrow."""

import re

from .table import fold

MISSING = frozenset(
    {"", "?", "??", ".", "..", "-", "--", "---", "\u2013", "\u2014", "\u2212"}
    | {"na", "n/a", "n.a.", "n.a", "n. a.", "#n/a", "#na", "<na>", "#nv", "#n/d", "(blank)"}
    | {"nan", "-nan", "+nan", "null", "(null)", "<null>", "\\n"}
)
INFINITE = re.compile("[-+\u2212]?(inf|infinity|\u221e)")
NOT_CALCULATED = "#FORMULA!"  # stands for a formula that was saved without its result
EXCEL_ERROR = re.compile(
    r"#(div/0!|value!|ref!|null!|name\?|num!|spill!|calc!|error!|formula!|wert!|###+)"
)

GAPS = " \u00a0\u2009\u202f'\u2019"  # These can only stand between thousands.
SIGN = "[-+\u2212\u2013]?"
EXPONENT = "([eE][-+\u2212]?[0-9]+)?"


def _number(decimal: str, thousands: str) -> str:
    fraction = f"[{decimal}][0-9]+"
    bare = f"([0-9]+({fraction}|[.])?|{fraction}){EXPONENT}"
    grouped = f"[1-9][0-9]{{0,2}}(([{thousands}][0-9]{{3}})+|([{GAPS}][0-9]{{3}})+)"
    if thousands == ",":
        grouped += "|[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}"  # India's 1,23,456
    return f"^{SIGN}({bare}|({grouped})({fraction})?)$"


# By decimal mark. 12 and 1,234 match both patterns, and only the latter differs in value.
NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
AMBIGUOUS = f"^{SIGN}[1-9][0-9]{{0,2}}[.,][0-9]{{3}}$"
ANY_NUMBER = re.compile("|".join(NUMBER.values()))


def is_number(cell: str) -> bool:
    return ANY_NUMBER.match(cell.strip()) is not None


def is_word(cell: str) -> bool:
    return not is_number(cell) and fold(cell) not in MISSING


def marks_shown(cell: str) -> set[str]:
    """The decimal mark that a cell proves, as 1,5 and 1.234.567 prove the comma."""
    marks = {mark for mark, pattern in NUMBER.items() if re.match(pattern, cell.strip())}
    return marks if len(marks) == 1 else set()
