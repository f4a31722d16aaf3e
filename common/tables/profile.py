"""All that a site tells of its table: an outline of names and kinds, and sums. `agreement.py` makes
the schema of these. Only rows that it trains on count, and only where there are five of them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..data.catalog import Labels
from ..errors import InputError
from ..messages import ColumnOutline, Outline
from ..settings import TableSettings
from ..settings.group import split_names
from ..text import did_you_mean, format_list, sanitize
from .cell_syntax import normalize_key, number_to_text
from .schema import MAX_CATEGORIES, MAX_NAME_LENGTH, MAX_SCHEMA_BYTES, MIN_ROWS_TO_SHARE
from .site_summary import Moments, encode_moments
from .table import Column, Table

MOST_CODES = 10  # A target with no more whole numbers than this has classes.
FEW = 20  # different values, which tell nothing of whether a column is an identifier
# Five rows may be five visits of one person, so these are left out however often they repeat.
PERSONAL = (
    "id|uuid|guid|mrn|ssn|(first|last|sur|full|patient)?name|address|phone|e-?mail|notes?|comments?"
)
ID_NAME = re.compile(rf"(.*[\W_])?({PERSONAL})|id[\W_].*|index|unnamed: \d+")
DATE = re.compile(r"\d{1,4}([-./])\d{1,2}\1\d{1,4}\b.*")
AMOUNT = re.compile(r"[-+]?([$€£¥] ?-?\d[\d.,' ]*|\d[\d.,' ]*[$€£¥%])")  # a number, with a unit
ID_ENDING = re.compile(r".*(id|no|nr|number|code|key)\.?")


@dataclass
class Profile:
    outline: Outline = field(default_factory=Outline)
    moments: dict[str, Moments] = field(default_factory=dict)  # by key, of columns of numbers

    def sums(self, columns: Sequence[str]) -> list[int]:
        found = (self.moments.get(normalize_key(name), Moments()) for name in columns)
        return [value for moments in found for value in encode_moments(moments)] + [1]

    def add_column(self, name: str, kind: str) -> ColumnOutline:
        self.outline.columns.append(column := ColumnOutline(name, kind))
        return column

    def outline_bytes(self) -> int:
        """Return an upper bound on the size of the outline as a message."""
        texts = (text for c in self.outline.columns for text in (c.name, c.kind, *c.categories))
        return sum(len(text.encode()) + 3 for text in texts) + 4 * len(self.outline.columns)


def key_in(table: Table, name: str, cure: str = "") -> str:
    if (key := normalize_key(name)) not in table.names:
        names = [sanitize(each, 60) for each in table.names.values()]
        guess = did_you_mean(name, names) or f" It has {format_list(names, 20)}."
        raise InputError(f"{table.path} has no column {sanitize(name)}.{guess} {cure}".strip())
    return key


def is_present(column: Column) -> NDArray[np.bool_]:
    return ~np.isnan(column.numbers) | (column.codes >= 0)


def as_categories(column: Column) -> tuple[list[str], Labels]:
    """Its different values, numbers too, and each row's place among them: -1 where missing."""
    is_number = ~np.isnan(column.numbers)
    numbers, places = np.unique(column.numbers[is_number], return_inverse=True)
    codes = column.codes.astype(np.int64)
    codes[is_number] = places + len(column.words)
    return [*column.words, *map(number_to_text, numbers.tolist())], codes


def refuse_words(table: Table, key: str, column: Column, cure: str) -> None:
    if len(rows := np.flatnonzero(column.codes >= 0)):
        word = sanitize(column.words[column.codes[rows[0]]], 60)
        raise InputError(f"{table.place(int(rows[0]), key)}: {word!r} is no number. {cure}")


def profiles(table: Table, sites: Sequence[Labels], settings: TableSettings) -> list[Profile]:
    """One for each of these sets of rows."""
    found, target = [Profile() for _ in sites], key_in(table, settings.target or "")
    ignored = {*map(normalize_key, [*split_names(settings.ignore), settings.site_column or ""])}
    categorical = {*map(normalize_key, split_names(settings.categorical))}
    names_used = table.names
    if settings.text:  # No other column matters, so not even its name is told.
        if key_in(table, settings.text) == target:
            raise InputError(f"Both text and target are {settings.text}. Name two columns.")
        names_used, categorical = {target: table.names[target]}, {target}
        for profile in found:
            profile.add_column(name=table.names[normalize_key(settings.text)], kind="prose")
    for key, name in names_used.items():
        if len(name) > MAX_NAME_LENGTH:
            raise InputError(f"{table.path} has a column's name of over {MAX_NAME_LENGTH} letters.")
        is_wanted = key == target or key in categorical
        if key in ignored or (ID_NAME.fullmatch(key) and not is_wanted):
            for profile in found:
                profile.add_column(name=name, kind="ignored" if key in ignored else "identifier")
            continue
        column = table.column(key, keep=True)
        has_numbers = 2 * np.count_nonzero(column.codes >= 0) <= np.count_nonzero(
            is_present(column)
        )
        has_numbers |= bool(column.words) and all(map(AMOUNT.fullmatch, column.words[:100]))
        if has_numbers and key not in categorical:
            cure = (
                "Write a plain one, or name the column in the server's --categorical or --ignore."
            )
            refuse_words(table, key, column, cure)
            for profile, rows in zip(found, sites, strict=True):
                _add_numbers(profile, name, column.numbers[rows], is_target=key == target)
            continue
        names, codes = as_categories(column)
        for profile, rows in zip(found, sites, strict=True):
            if not _add_categories(profile, name, names, codes[rows], is_wanted):
                raise InputError(
                    f"{table.path}: {name} has over {MAX_CATEGORIES} different values, or one of "
                    f"over {MAX_NAME_LENGTH} letters. That is past the limit for categories."
                )
    if any(profile.outline_bytes() > MAX_SCHEMA_BYTES for profile in found):
        raise InputError(f"{table.path} has too many categories. Leave out columns with --ignore.")
    return found


def _add_numbers(profile: Profile, name: str, values: NDArray[np.float64], is_target: bool) -> None:
    told = profile.add_column(name=name, kind="number")
    if len(values := values[~np.isnan(values)]) < MIN_ROWS_TO_SHARE:
        told.kind = "sparse"
    elif not is_target and _are_identifiers(normalize_key(name), values):
        told.kind = "identifier"
    else:
        profile.moments[normalize_key(name)] = Moments(
            len(values), float(values.mean()), float(values.var())
        )
    if is_target and told.kind == "number" and (values == np.rint(values)).all():
        codes, counts = np.unique(values, return_counts=True)
        if len(codes) <= MOST_CODES:
            told.kind = "code"
            told.categories.extend(map(number_to_text, codes[counts >= MIN_ROWS_TO_SHARE].tolist()))


def _are_identifiers(key: str, values: NDArray[np.float64]) -> bool:
    """Whole and all different, and with one more sign: prices may be that much too."""
    for some in values[:2000], values:  # The first few settle most columns.
        if len(some) <= FEW or (some % 1).any() or len(np.unique(some)) < len(some):
            return False
    low, high = values.min(), values.max()
    are_long = (
        low >= 1e6 and len(number_to_text(low)) == len(number_to_text(high)) and (values % 10).any()
    )
    are_counted = high - low < len(values) * (10 if (np.diff(values) > 0).all() else 2)
    return bool(ID_ENDING.fullmatch(key) or are_counted or are_long)


def _is_free(values: list[str], rows: int) -> bool:
    return len(values) > max(FEW, rows / 2) or 2 * sum(map(bool, map(DATE.match, values))) > len(
        values
    )


def _add_categories(
    profile: Profile, name: str, names: list[str], codes: Labels, is_wanted: bool
) -> bool:
    """False if the column is wanted as categories, and is past their limits."""
    used, counts = np.unique(codes[codes >= 0], return_counts=True)
    told = profile.add_column(name=name, kind="category")
    fits = len(used) <= MAX_CATEGORIES and all(len(names[n]) <= MAX_NAME_LENGTH for n in used)
    if counts.sum() < MIN_ROWS_TO_SHARE:
        told.kind = "sparse"
    elif not fits or (_is_free([names[n] for n in used], counts.sum()) and not is_wanted):
        told.kind = "text"
    else:
        told.categories.extend(names[code] for code in used[counts >= MIN_ROWS_TO_SHARE])
    return fits or not is_wanted
