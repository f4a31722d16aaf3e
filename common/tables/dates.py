"""Reads a column of dates, and gives each date's year, month, weekday and hour.

Whether 01/02/2024 is in January or February follows from the column's other dates, such as
13/02/2024, and otherwise from the schema. A time is taken as written, whatever its time zone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..text import sanitize
from .table import Column, Table, as_categories, is_present

DatePart = Literal["year", "month", "weekday", "hour"]
DateOrder = Literal["day_first", "month_first"]
Integers = NDArray[np.int64]

# The categories of each part. A part without any is a number. Weekday 1 is Monday.
DATE_PARTS: dict[DatePart, tuple[str, ...]] = {
    "year": (),
    "month": tuple(map(str, range(1, 13))),
    "weekday": tuple(map(str, range(1, 8))),
    "hour": (),
}
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_YEAR, _MONTH, _DAY = r"(?P<year>\d{4})", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"
_MONTH_NAME = r"(?P<month>[a-z]{3})[a-z]*"
_TIME = (
    r"(?:[t, ]+(?P<hour>\d\d?):\d\d(?::\d\d(?:[.,]\d+)?)? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|[-+]\d\d:?\d*)?)?"
)
EITHER_ORDER = f"{_DAY}[-/]{_MONTH}[-/]{_YEAR}"
FORMATS = (
    f"{_YEAR}[-./]{_MONTH}[-./]{_DAY}",
    rf"{_DAY}\. ?{_MONTH}\. ?{_YEAR}",
    f"{_DAY}[-./ ]*{_MONTH_NAME}[-.,/ ]*{_YEAR}",
    f"{_MONTH_NAME}[-. ]+{_DAY}[-, ]+{_YEAR}",
    EITHER_ORDER,
)


@dataclass(frozen=True)
class Dates:
    """The fields of some texts that may be dates. Each array has one entry for each text.

    Attributes:
        is_date: Whether the text is a date that exists.
        is_ambiguous: Whether its day and month could be swapped. They are then read day first.
        is_day_first: Whether it shows that its file puts the day first, as 13/02/2024 does.
        is_month_first: Likewise for 02/13/2024.
    """

    year: Integers
    month: Integers
    day: Integers
    hour: Integers
    is_date: NDArray[np.bool_]
    is_ambiguous: NDArray[np.bool_]
    is_day_first: NDArray[np.bool_]
    is_month_first: NDArray[np.bool_]

    def orders(self, selected: NDArray[np.int32] | slice = slice(None)) -> list[DateOrder]:
        """Return whether the selected dates put the day first, the month first, or show both."""
        shown: dict[DateOrder, NDArray[np.bool_]] = {
            "day_first": self.is_day_first,
            "month_first": self.is_month_first,
        }
        return [order for order, mask in shown.items() if mask[selected].any()]

    def part(self, part: DatePart, order: DateOrder | None = None) -> Integers:
        """Return the year, month, weekday or hour of each date.

        `order` decides whether an ambiguous date such as 01/02/2024 has the day or the month first.
        """
        month, day = _swap(self.month, self.day, self.is_ambiguous & (order == "month_first"))
        if part == "weekday":
            return (
                _days_since_1970(self.year, month, day) + 3
            ) % 7 + 1  # That began on a Thursday.
        return {"year": self.year, "month": month, "hour": self.hour}[part]


def part_name(column_name: str, part: DatePart) -> str:
    """Return the name of the feature for a date column's year, month, weekday or hour."""
    return f"{column_name} ({part})"


def parse_dates(words: Sequence[str]) -> Dates:
    """Split each of a column's distinct words into the fields of a date, if it is one."""
    return _parse_dates(tuple(words))


def read_date_part(
    table: Table, key: str, column: Column, part: DatePart, default_order: DateOrder | None
) -> Column:
    """Return the year, month, weekday or hour of each date in a column, as numbers.

    Raises InputError for a cell that is not a date.

    `default_order` applies if the column's own dates do not show the order of day and month.
    """

    def refuse(is_bad: NDArray[np.bool_], problem: str) -> None:
        if is_bad.any():
            row = int(is_bad.argmax())
            names, codes = as_categories(column)
            cell = sanitize(names[codes[row]], 60)
            raise InputError(f"{table.locate(row, key)}: {cell!r} {problem}, as in 2024-03-15.")

    def by_row(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return np.append(mask, False)[column.codes]  # Code -1, for no word, picks the last entry.

    dates = parse_dates(column.words)
    refuse(is_present(column) & ~by_row(dates.is_date), "is no date. Empty it, or write a date")
    order = default_order
    if orders := dates.orders():
        order = orders[0] if len(orders) == 1 else None
    if order is None and DATE_PARTS[part]:
        problem = "may have the day or the month first. Write the dates with the year first"
        refuse(by_row(dates.is_ambiguous), problem)
    numbers = np.append(dates.part(part, order), np.nan)[column.codes]
    return Column(numbers, np.full(len(numbers), -1, np.int32), words=())


@lru_cache(maxsize=16)  # The holdout, the summary and each of the four parts ask for the same.
def _parse_dates(words: tuple[str, ...]) -> Dates:
    import pyarrow as pa
    import pyarrow.compute as pc

    text = pc.ascii_lower(pa.array(words, pa.large_string()))
    year, month, day, hour = np.zeros((4, len(words)), np.int64)
    has_either_order = np.zeros(len(words), bool)
    for pattern in FORMATS:
        whole = f"^{pattern}{_TIME}$"
        fits = np.asarray(pc.match_substring_regex(text, whole))  # This is faster than extracting.
        found = pc.extract_regex(text.filter(fits), whole)
        year[fits] = found.field("year").cast(pa.int64())
        day[fits] = found.field("day").cast(pa.int64())
        if _MONTH_NAME in pattern:
            months = pc.index_in(found.field("month"), pa.array(MONTHS, text.type))
            month[fits] = np.asarray(months.fill_null(-1)) + 1
        else:
            month[fits] = found.field("month").cast(pa.int64())
        hours = np.asarray(pc.utf8_lpad(found.field("hour"), 1, "0").cast(pa.int64()))
        is_am, is_pm = (np.asarray(pc.equal(found.field("half"), half)) for half in ("am", "pm"))
        hour[fits] = np.where(is_am | is_pm, hours % 12 + 12 * is_pm, hours)
        has_either_order[fits] = pattern == EITHER_ORDER

    is_day_first = has_either_order & (day > 12)
    is_month_first = has_either_order & (month > 12)
    month, day = _swap(month, day, is_month_first)
    month_length = _days_since_1970(year, month + 1, 1) - _days_since_1970(year, month, 1)
    is_date = (month >= 1) & (month <= 12) & (day >= 1) & (day <= month_length) & (hour < 24)
    is_ambiguous = has_either_order & (day <= 12) & (day != month)
    return Dates(year, month, day, hour, is_date, is_ambiguous, is_day_first, is_month_first)


def _swap(month: Integers, day: Integers, where: NDArray[np.bool_]) -> tuple[Integers, Integers]:
    return np.where(where, day, month), np.where(where, month, day)


def _days_since_1970(year: Integers, month: Integers, day: Integers | int) -> Integers:
    first_of_month = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
    days: Integers = first_of_month.astype("datetime64[D]").astype(np.int64) + day - 1
    return days
