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
    identifier  Its values, or its name and its values, look like an identifier or a personal note.
    unclear     It may be an identifier, but this site has too few values to tell.
    group       It is named in --group.
    text        Too many distinct words to be categories, for this site's number of rows.
    ignored     It is named in --ignore or --site-column.
    date        Dates that can be read in only one way.
    day_first, month_first, either_first
                Dates such as 01/02/2024, and the order that this site's other dates show.
    odd_dates   Mostly dates, but not all can be read.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.catalog import Indices
from ..errors import InputError
from ..messages import ColumnOutline, Outline
from ..privacy.small_counts import has_small_count
from ..settings import TableSettings
from ..settings.group import split_names
from .cell_syntax import SYMBOL_PATTERN, CellRule, normalize_key, number_to_text
from .dates import DATE_PARTS, Dates, parse_dates, part_name
from .feature_encoding import is_positive
from .identifiers import FEW_VALUES, MAX_CODES, MAX_LABELS, Evidence, find_identifiers, holds_codes
from .schema import MAX_CATEGORIES, MAX_NAME_LENGTH, MAX_SCHEMA_BYTES, MIN_ROWS_TO_SHARE
from .table import (
    Column,
    Table,
    as_categories,
    is_present,
    missing_markers,
    require_column,
    require_numbers,
)
from .target_leakage import predicts_target, sample_rows

# A target with at most this many distinct whole numbers is treated as classes.
MAX_INTEGER_CLASSES = 10
# A site lists this many of a column's categories, of which the server keeps up to MAX_CATEGORIES.
MAX_LISTED = 2 * MAX_CATEGORIES
NAMES_PER_BLOCK = 20
HASH_LENGTH = 16  # The hexadecimal digits in a category's hash.

DATE = re.compile(r"\d{1,4}([-./])\d{1,2}\1\d{1,4}\b.*")
NUMBER_WITH_SYMBOLS = re.compile(f"(?=.*[<>≤≥$€£¥%]){SYMBOL_PATTERN}")
LIMIT = re.compile("[<>≤≥]")  # The start of a value beyond a limit of detection, such as <5.
CODE = re.compile(r"[A-Za-z].*\d")  # The start of a code such as V45 or QX 1042.
NO_NUMBER_ADVICE = (
    "Write a plain number, or name the column in the server's --categorical or --ignore. Its "
    "--missing names words for a missing value, and its --numeric reads <5, $5 and 5% as 5."
)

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

        The list ends with a 1, which adds up to the number of sites. A column whose statistics the
        site withholds gives zeros.
        """
        integers = []
        for name in columns:
            integers += encode_moments(self.moments.get(normalize_key(name), Moments()))
        return [*integers, 1]


# Outlines one site's part of a column, given the column's name, the site's rows and its summary.
Outliner = Callable[[str, SiteRows, SiteSummary], ColumnOutline]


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
    summaries = [SiteSummary(Outline(rows=len(site.training))) for site in sites]
    target = require_column(table, settings.target or "")
    ignored = set(map(normalize_key, [*split_names(settings.ignore), settings.site_column or ""]))
    categorical = set(map(normalize_key, split_names(settings.categorical)))
    if settings.positive:
        categorical.add(target)
    numeric = set(map(normalize_key, split_names(settings.numeric)))
    if settings.time:
        numeric.add(normalize_key(settings.time))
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

    _refuse_marker_among_like_classes(table, target)
    target_column = table.column(target, cache=True)
    are_classes = target in categorical or bool(target_column.words)
    if settings.positive:
        targets = is_positive(target_column, split_names(settings.positive)).astype(np.float64)
    elif are_classes:
        targets = as_categories(target_column)[1].astype(np.float64)
    else:
        targets = target_column.numbers
    samples = [sample_rows(site.training) for site in sites]

    for key in keys:
        name = table.names[key]
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"{table.path} has a column name of over {MAX_NAME_LENGTH} letters.")
        using = []  # The summary, the rows and the sample of each site that may use this column.
        for summary, site, sample, found in zip(
            summaries, sites, samples, identifiers, strict=True
        ):
            if kind := left_out.get(key) or _identifier_kind(found.get(key)):
                summary.outline.columns.append(ColumnOutline(name, kind))
            else:
                using.append((summary, site, sample))
        if not using:
            continue
        column = table.column(key, cache=True)  # Encoding the rows will need the column again.
        if key in numeric or (key not in categorical and _is_numeric(name, column, key == target)):
            require_numbers(table, key, column, NO_NUMBER_ADVICE)
            may_be_classes = key == target and key not in numeric
            outline: Outliner = partial(_outline_numbers, column, may_be_classes)
        else:
            outline = _outliner_of_words(table, key, key == target, key in categorical)
        for summary, site, sample in using:
            result = outline(name, site, summary)
            is_outcome = key in (target, normalize_key(settings.time or ""))
            if not is_outcome and result.kind not in ("sparse", "text", "odd_dates"):
                has_classes = are_classes or len(np.unique(targets[sample])) <= MAX_INTEGER_CLASSES
                is_predictor = predicts_target(column, sample, targets[sample], has_classes)
                result = replace(result, predicts_target=is_predictor)
            summary.outline.columns.append(result)
    if any(_outline_bytes(summary) > MAX_SCHEMA_BYTES for summary in summaries):
        raise InputError(f"{table.path} has too many categories. Leave out columns with --ignore.")
    return summaries


def sort_in_blocks(names: Sequence[str]) -> list[str]:
    """Partly sort category names, to hide the exact order of their frequencies.

    `names` starts with the most frequent. It is cut into blocks of `NAMES_PER_BLOCK`, and each
    block is sorted alphabetically. The server can still tell roughly which categories are frequent,
    and keep those if there are too many.
    """
    starts = range(0, len(names), NAMES_PER_BLOCK)
    return [name for start in starts for name in sorted(names[start : start + NAMES_PER_BLOCK])]


def _refuse_marker_among_like_classes(table: Table, target: str) -> None:
    """Raise InputError if a text such as NA in the target column could be a class or be missing.

    That is so if it has the same form as all the classes. For example, beside EU and AS, NA may
    well mean North America.
    """

    def shape(text: str) -> str:
        return re.sub("[-+]+", "+", re.sub("[A-Z]", "A", text))

    shapes = set(map(shape, table.column(target, cache=True).words))
    for marker in missing_markers(table, target):
        if shapes == {shape(marker)}:
            name = table.names[target]
            raise InputError(
                f"{table.path}: {marker} in {name} may be a class or a missing value. Start the "
                f"run with --not-missing={marker}, or with --missing {name}={marker}."
            )


def _identifier_kind(evidence: Evidence | None) -> str | None:
    if evidence is None:
        return None
    return "unclear" if evidence is Evidence.UNCLEAR else "identifier"


def _is_numeric(name: str, column: Column, is_target: bool) -> bool:
    """Return whether a column is meant to hold numbers, in which case a word in it is an error."""
    if holds_codes(name) and not is_target:
        return False
    words = column.words[:100]
    if not words:
        return True
    numbers = np.unique(column.numbers[~np.isnan(column.numbers)])
    word_share = np.count_nonzero(column.codes >= 0) / np.count_nonzero(is_present(column))
    num_codes = sum(CODE.match(word) is not None for word in words)
    if num_codes > max(1, len(words) / 2) and word_share >= 0.05:
        return False  # Tickets or diagnoses, of which some have letters.
    if word_share <= 0.5:
        return True
    are_limits = all(map(LIMIT.match, words))
    if not len(numbers):  # <5 and >=5 alone are categories, and $5 and 12% are amounts.
        return not are_limits and all(map(NUMBER_WITH_SYMBOLS.match, words))
    # A measurement may be mostly below its limit of detection, written as <5 or as "negative".
    are_measured = len(numbers) > MAX_CODES or bool((numbers % 1).any())
    has_symbols = are_limits or all(map(NUMBER_WITH_SYMBOLS.match, words))
    return has_symbols or (are_measured and len(words) <= MAX_LABELS)


def _outliner_of_words(table: Table, key: str, is_target: bool, is_categorical: bool) -> Outliner:
    """Choose the function that summarizes a non-numeric column for each site.

    The column may hold dates, categories or free text.
    """
    column = table.column(key, cache=True)
    if not (is_target or is_categorical) and parse_dates(column.words[:100]).is_date.any():
        dates = parse_dates(column.words)
        if 2 * np.count_nonzero(dates.is_date) >= len(column.words):
            return partial(_outline_dates, column, dates)
    if not np.isnan(column.numbers).all():
        column = table.column(key, rule=replace(table.rules.get(key, CellRule()), as_written=True))
    categories, codes = as_categories(column)
    if is_target and (
        len(categories) > MAX_CATEGORIES or max(map(len, categories)) > MAX_NAME_LENGTH
    ):
        raise InputError(
            f"{table.path}: {table.names[key]} has over {MAX_CATEGORIES} different values, or one "
            f"of over {MAX_NAME_LENGTH} letters. That is past the limit for classes."
        )
    return partial(_outline_categories, categories, codes, is_target or is_categorical)


def _outline_numbers(
    column: Column, may_be_classes: bool, name: str, site: SiteRows, summary: SiteSummary
) -> ColumnOutline:
    """Describe a site's numeric column, and record its mean and variance if they may be shared."""
    key = normalize_key(name)
    numbers = column.numbers[site.training]
    numbers = numbers[~np.isnan(numbers)]
    if len(numbers) < MIN_ROWS_TO_SHARE:
        return ColumnOutline(name, "sparse")
    summary.moments[key] = _moments(numbers)
    if may_be_classes and (numbers == np.rint(numbers)).all():
        distinct, counts = np.unique(numbers, return_counts=True)
        # The count, the sum and the sum of squares would give the counts of up to three classes.
        if len(distinct) <= 3 and has_small_count(counts):
            del summary.moments[key]
        if len(distinct) <= MAX_INTEGER_CLASSES:
            classes = list(map(number_to_text, distinct[counts >= MIN_ROWS_TO_SHARE].tolist()))
            has_rare = len(classes) < len(distinct)
            return ColumnOutline(name, "code", classes, has_rare_categories=has_rare)
    return ColumnOutline(name, "number")


def _outline_dates(
    column: Column, dates: Dates, name: str, site: SiteRows, summary: SiteSummary
) -> ColumnOutline:
    """Describe a site's column of dates, and record the mean and variance of years and hours."""
    labeled, training = (column.codes[rows] for rows in site)
    labeled, training = labeled[labeled >= 0], training[training >= 0]
    orders = dates.orders(labeled)
    has_numbers = not np.isnan(column.numbers[site.labeled]).all()
    if has_numbers or len(orders) > 1 or not dates.is_date[labeled].all():
        return ColumnOutline(name, "odd_dates")
    if len(training) >= MIN_ROWS_TO_SHARE:
        for part in (part for part, categories in DATE_PARTS.items() if not categories):
            key = normalize_key(part_name(name, part))
            summary.moments[key] = _moments(dates.part(part)[training].astype(np.float64))
    if orders:
        return ColumnOutline(name, orders[0])
    return ColumnOutline(name, "either_first" if dates.is_ambiguous[labeled].any() else "date")


def _moments(numbers: NDArray[np.float64]) -> Moments:
    return Moments(len(numbers), float(numbers.mean()), float(numbers.var()))


def _outline_categories(
    categories: Sequence[str],
    codes: Indices,
    is_named: bool,
    name: str,
    site: SiteRows,
    summary: SiteSummary,
) -> ColumnOutline:
    """Describe a site's categorical column, and record its frequent categories.

    `codes` has each row's index into `categories`, or -1. If the column `is_named` as the target or
    in --categorical, the result lists the categories for the server. Otherwise they are added to
    the summary's `withheld_names`, which stay at the site for now.
    """
    training = codes[site.training]
    used_codes, counts = np.unique(training[training >= 0], return_counts=True)
    if counts.sum() < MIN_ROWS_TO_SHARE:
        return ColumnOutline(name, "sparse")
    if not is_named:
        if len(used_codes) > max(FEW_VALUES, counts.sum() / 2):
            return ColumnOutline(name, "text")
        if 2 * sum(bool(DATE.match(categories[code])) for code in used_codes) > len(used_codes):
            return ColumnOutline(name, "odd_dates")
    order = np.argsort(-counts, kind="stable")
    frequent = (categories[code] for code in used_codes[order][counts[order] >= MIN_ROWS_TO_SHARE])
    listed = [each for each in frequent if len(each) <= MAX_NAME_LENGTH][:MAX_LISTED]
    has_rare = len(listed) < len(np.setdiff1d(codes[site.labeled], [-1]))
    if is_named:
        return ColumnOutline(name, "category", sort_in_blocks(listed), has_rare_categories=has_rare)
    if listed:
        summary.withheld_names[normalize_key(name)] = listed
    return ColumnOutline(
        name, "category", withholds_names=bool(listed), has_rare_categories=has_rare
    )


def _outline_bytes(summary: SiteSummary) -> int:
    """Return an upper bound on the size of the message that lists a site's columns.

    It allows 5 bytes of framing for each string.
    """
    columns = summary.outline.columns
    withheld = [name for names in summary.withheld_names.values() for name in names]
    strings = [text for each in columns for text in (each.name, each.kind, *each.categories)]
    hash_bytes = len(withheld) * (HASH_LENGTH + 5)
    return sum(len(text.encode()) + 5 for text in (*strings, *withheld)) + hash_bytes
