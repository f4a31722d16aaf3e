"""Computes what a site reveals about its table so that the sites can agree on a schema.

A site's summary has three parts. The *outline* gives each column's name and kind. The *withheld
names* of its categories leave the site only as `category_matching.py` allows. The *sums* give each
numeric column's count, sum and sum of squares. Only training rows are summarized, and a sum or a
category is included only if at least five rows contribute to it. No value of an identifier or of
the group column is included. `schema_agreement.py` combines the summaries of all sites.

In an outline, each column has one of these kinds:

    number      Numbers.
    code        A target with a few distinct whole numbers, which may be classes.
    category    Words, or any column named in --categorical.
    prose       The column named in --text, which a pretrained model reads.
    sparse      Too few values to reveal anything.
    identifier  Its name or its values look like an identifier or a personal note.
    group       It is named in --group.
    text        Dates, or too many distinct words to be categories.
    ignored     It is named in --ignore or --site-column.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.catalog import Indices
from ..errors import InputError
from ..messages import ColumnOutline, Outline
from ..privacy.small_counts import has_small_count
from ..settings import TableSettings
from ..settings.group import split_names
from .cell_syntax import normalize_key, number_to_text
from .identifiers import FEW_VALUES, find_identifiers
from .schema import MAX_CATEGORIES, MAX_NAME_LENGTH, MAX_SCHEMA_BYTES, MIN_ROWS_TO_SHARE
from .table import Column, Table, as_categories, is_present, require_column, require_numbers

# A target with at most this many distinct whole numbers is treated as classes.
MAX_INTEGER_CLASSES = 10
HASH_LENGTH = 16  # The hexadecimal digits in a category's hash.

DATE = re.compile(r"\d{1,4}([-./])\d{1,2}\1\d{1,4}\b.*")
NUMBER_WITH_UNIT = re.compile(r"[-+]?([$€£¥] ?-?\d[\d.,' ]*|\d[\d.,' ]*[$€£¥%])")

# A sum is sent as a fixed-point integer, so that sums add up exactly in any order and under masks.
# The integer is split into digits of 40 bits, which cannot overflow an int64 when they are added.
# Ten digits, or 400 bits, hold the squares of ten million numbers up to 1e30.
DIGIT_BITS = 40
DIGITS_PER_SUM = 10
FIXED_POINT_ONE = 1 << 160
INTEGERS_PER_COLUMN = 1 + 2 * DIGITS_PER_SUM  # The count, the sum and the sum of squares.


class Moments(NamedTuple):
    """The count, mean and variance of the numbers in one column."""

    rows: int = 0
    mean: float = 0.0
    variance: float = 0.0


class SiteRows(NamedTuple):
    """One site's rows of a table."""

    labeled: Indices  # These decide which columns are identifiers, as they do for the holdout.
    training: Indices  # Only these are summarized.


@dataclass
class SiteSummary:
    """Everything that one site may reveal about its table's columns before training.

    Attributes:
        outline: The name and kind of each column, the target's classes, and the categories of
            the columns in --categorical.
        withheld_names: The categories of each other column, most frequent first, by its key.
        moments: The count, mean and variance of each numeric column, by the column's key.
    """

    outline: Outline = field(default_factory=Outline)
    withheld_names: dict[str, list[str]] = field(default_factory=dict)
    moments: dict[str, Moments] = field(default_factory=dict)

    def sums(self, columns: Sequence[str]) -> list[int]:
        """Return each named column's count, sum and sum of squares as integers to add over sites.

        A final 1 counts this site. A column that the site reveals nothing about gives zeros.
        """
        integers = []
        for name in columns:
            integers += encode_moments(self.moments.get(normalize_key(name), Moments()))
        return [*integers, 1]


def encode_moments(moments: Moments) -> list[int]:
    """Encode a column's count, sum and sum of squares as integers that can be added over sites."""
    mean = Fraction(moments.mean)
    total = moments.rows * mean
    total_of_squares = moments.rows * (Fraction(moments.variance) + mean**2)
    return [moments.rows, *_to_digits(total), *_to_digits(total_of_squares)]


def decode_moments(integers: Sequence[int]) -> Moments:
    """Return a column's count, mean and variance over all sites.

    The input is the sum of the integers that `encode_moments` gave at each site.
    """
    rows = integers[0]
    if rows <= 0:
        return Moments()
    mean = _from_digits(integers[1 : 1 + DIGITS_PER_SUM]) / rows
    mean_square = _from_digits(integers[1 + DIGITS_PER_SUM : INTEGERS_PER_COLUMN]) / rows
    return Moments(rows, float(mean), float(max(mean_square - mean**2, Fraction(0))))


def _to_digits(value: Fraction) -> list[int]:
    """Round a value to fixed point and split it into 40-bit digits that can be summed over sites.

    The lowest digit comes first, and the last one is signed.
    """
    remainder = round(value * FIXED_POINT_ONE)
    digits = []
    for _ in range(DIGITS_PER_SUM - 1):
        remainder, digit = divmod(remainder, 1 << DIGIT_BITS)
        digits.append(digit)
    return [*digits, remainder]


def _from_digits(digits: Sequence[int]) -> Fraction:
    """Rebuild a number from fixed-point digits, which may be sums over sites, above 40 bits."""
    integer = sum(digit << (DIGIT_BITS * position) for position, digit in enumerate(digits))
    return Fraction(integer, FIXED_POINT_ONE)


def summarize_table(
    table: Table, sites: Sequence[SiteRows], settings: TableSettings
) -> list[SiteSummary]:
    """Compute what each site may reveal of its columns: names, kinds, categories and statistics.

    `sites` gives the indices of each site's rows in the table.
    """
    summaries = [SiteSummary() for _ in sites]
    target = require_column(table, settings.target or "")
    ignored = set(map(normalize_key, [*split_names(settings.ignore), settings.site_column or ""]))
    categorical = set(map(normalize_key, split_names(settings.categorical)))
    if settings.positive:
        categorical.add(target)
    numeric = set(map(normalize_key, split_names(settings.numeric)))
    keys = list(table.names)
    if settings.text:
        text = require_column(table, settings.text)
        if text == target:
            raise InputError(f"Both text and target are {settings.text}. Name two columns.")
        for summary in summaries:
            summary.outline.columns.append(ColumnOutline(table.names[text], "prose"))
        keys = [target]  # A text model uses no other column, so not even their names are revealed.
        categorical = {target}

    left_out = dict.fromkeys(ignored, "ignored")
    if settings.group_column:
        group = normalize_key(settings.group_column)
        if group == target or group in categorical:
            raise InputError(
                f"{settings.group_column} is the group column, whose values never leave a site, "
                "so it can be neither the target nor categorical. Change one of these settings."
            )
        left_out.setdefault(group, "group")
    identifiers = [
        {} if settings.text else find_identifiers(table, rows.labeled, settings) for rows in sites
    ]

    for key in keys:
        name = table.names[key]
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"{table.path} has a column name of over {MAX_NAME_LENGTH} letters.")
        using = []  # The summary and the rows of each site that may use this column.
        for summary, site, found in zip(summaries, sites, identifiers, strict=True):
            if kind := left_out.get(key, "identifier" if key in found else None):
                summary.outline.columns.append(ColumnOutline(name, kind))
            else:
                using.append((summary, site.training))
        if not using:
            continue
        column = table.column(key, cache=True)  # Encoding the rows will need the column again.
        if key in numeric or (_is_numeric(column) and key not in categorical):
            advice = (
                "Write a plain number, or name the column in the server's --categorical or "
                "--ignore. Its --missing names words for a missing value, and its --numeric "
                "reads <5, $5 and 5% as 5."
            )
            require_numbers(table, key, column, advice)
            may_be_classes = key == target and key not in numeric
            for summary, rows in using:
                _add_numeric_column(summary, name, column.numbers[rows], may_be_classes)
            continue
        categories, codes = as_categories(column)
        is_required = key == target or key in categorical
        for summary, rows in using:
            outline = _outline_categories(table, name, categories, codes[rows], is_required)
            if is_required:
                outline.categories.sort()  # Their order would tell which is most frequent.
            elif outline.categories:
                summary.withheld_names[key] = outline.categories
                outline = ColumnOutline(name, outline.kind, withholds_names=True)
            summary.outline.columns.append(outline)
    if any(_outline_bytes(summary) > MAX_SCHEMA_BYTES for summary in summaries):
        raise InputError(f"{table.path} has too many categories. Leave out columns with --ignore.")
    return summaries


def _is_numeric(column: Column) -> bool:
    """Return whether a column is meant to hold numbers, in which case a word in it is an error.

    That is so if at least half of its values are numbers, or if its words are amounts such as $5.
    """
    num_words = np.count_nonzero(column.codes >= 0)
    if 2 * num_words <= np.count_nonzero(is_present(column)):
        return True
    return all(map(NUMBER_WITH_UNIT.fullmatch, column.words[:100]))


def _add_numeric_column(
    summary: SiteSummary, name: str, numbers: NDArray[np.float64], may_be_classes: bool
) -> None:
    """Add a numeric column to the description of its table that a site reveals.

    The column's count, mean and variance are included only if they may be shared.
    """
    key = normalize_key(name)
    numbers = numbers[~np.isnan(numbers)]
    if len(numbers) < MIN_ROWS_TO_SHARE:
        summary.outline.columns.append(ColumnOutline(name, "sparse"))
        return
    summary.moments[key] = Moments(len(numbers), float(numbers.mean()), float(numbers.var()))
    outline = ColumnOutline(name, "number")
    if may_be_classes and (numbers == np.rint(numbers)).all():
        distinct, counts = np.unique(numbers, return_counts=True)
        if len(distinct) <= MAX_INTEGER_CLASSES:
            classes = distinct[counts >= MIN_ROWS_TO_SHARE].tolist()
            outline = ColumnOutline(name, "code", list(map(number_to_text, classes)))
        # The count, the sum and the sum of squares would give the counts of up to three classes.
        if len(distinct) <= 3 and has_small_count(counts):
            del summary.moments[key]
    summary.outline.columns.append(outline)


def _outline_categories(
    table: Table, name: str, categories: Sequence[str], codes: Indices, is_required: bool
) -> ColumnOutline:
    """Describe a categorical column as one site may reveal it: its kind and its category names.

    `codes` holds each of the site's rows as an index into `categories`, or -1 if it is missing.
    A column that `is_required` is never left out as free text, so past the limits it is an error.
    The most frequent category comes first.
    """
    used_codes, counts = np.unique(codes[codes >= 0], return_counts=True)
    exceeds_limits = len(used_codes) > MAX_CATEGORIES or any(
        len(categories[code]) > MAX_NAME_LENGTH for code in used_codes
    )
    if exceeds_limits and is_required:
        raise InputError(
            f"{table.path}: {name} has over {MAX_CATEGORIES} different values, or one of "
            f"over {MAX_NAME_LENGTH} letters. That is past the limit for categories."
        )
    if counts.sum() < MIN_ROWS_TO_SHARE:
        return ColumnOutline(name, "sparse")
    if not is_required and (
        exceeds_limits or _is_free_text([categories[code] for code in used_codes], counts.sum())
    ):
        return ColumnOutline(name, "text")
    order = np.argsort(-counts, kind="stable")
    frequent = used_codes[order][counts[order] >= MIN_ROWS_TO_SHARE]
    return ColumnOutline(name, "category", [categories[code] for code in frequent])


def _is_free_text(distinct: Sequence[str], rows: int) -> bool:
    """Return whether a column's distinct values are too many for its rows, or are mostly dates."""
    num_dates = sum(DATE.match(value) is not None for value in distinct)
    return len(distinct) > max(FEW_VALUES, rows / 2) or 2 * num_dates > len(distinct)


def _outline_bytes(summary: SiteSummary) -> int:
    """Return an upper bound on an outline's size as a message, with 5 bytes of framing a string."""
    columns = summary.outline.columns
    withheld = [name for names in summary.withheld_names.values() for name in names]
    strings = [text for each in columns for text in (each.name, each.kind, *each.categories)]
    hash_bytes = len(withheld) * (HASH_LENGTH + 5)
    return sum(len(text.encode()) + 5 for text in (*strings, *withheld)) + hash_bytes
