"""Combines the sites' column summaries into a schema, which says how columns become features.

It takes two steps. Each site's outline (its columns' names, kinds and categories) goes into a
draft, which fixes the columns and their categories. The sum of the sites' column sums then gives
each numeric column its mean and scale. The order of the sites does not affect the result.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from ..messages import ColumnOutline, Outline, OutlineRequest
from ..settings import Experiment, TableSettings
from ..settings.defaults import has_first_defaults
from ..settings.group import split_names, split_pairs
from ..text import did_you_mean, format_list, sanitize
from .category_matching import (
    MAX_NAMES_OF_SINGLE_SITE,
    answer_outline_request,
    next_outline_requests,
    settle_kinds,
    unmatched_name_limit,
)
from .cell_syntax import PLAIN_NUMBER, normalize_key
from .column_settings import add_rule
from .dates import DATE_PARTS, part_name
from .schema import MAX_CATEGORIES, MIN_ROWS_TO_SHARE, POSITIVE_CLASSES, Schema, category_key
from .site_summary import (
    INTEGERS_PER_COLUMN,
    MAX_INTEGER_CLASSES,
    MAX_LISTED,
    NAMES_PER_BLOCK,
    Moments,
    SiteSummary,
    decode_moments,
)

# One column as each site that has it reports it: pairs of the site's name and its outline.
ColumnBySite = list[tuple[str, ColumnOutline]]

NO_AND_YES = (("0", "1"), ("no", "yes"), ("n", "y"), ("false", "true"))

# If any site reports one of these kinds, the column is left out, with the first reason that fits.
LEFT_OUT_REASONS = {
    "ignored": "as the settings say",
    "identifier": "looks like an identifier or a note; if it is neither, use --categorical or "
    "--numeric",
    "group": "it groups the rows",
    "odd_dates": "dates, of which some cannot be read; write them as 2024-03-15, or use --missing",
    "text": "too many different values",
}
DATE_ORDERS = {"day_first", "month_first"}
DATE_KINDS = {"date", "either_first", *DATE_ORDERS}
# These say why a column's names stay at the sites. They must not quote one.
HOW_TO_SHARE = "if its values name nobody, use --categorical"
NO_SHARED_CATEGORY = f"no two sites have a category in common; {HOW_TO_SHARE}"
POOLED_UNSHARED = f"categories that only one site has count as one; {HOW_TO_SHARE}"
POOLED_RARE = f"all but the {MAX_CATEGORIES} most frequent categories count as one"
POOLED_INFREQUENT = (
    f"all but the {MAX_NAMES_OF_SINGLE_SITE} most frequent categories count as one; {HOW_TO_SHARE}"
)


@dataclass
class SchemaDraft:
    """A schema whose numeric columns do not yet have their means and scales.

    `target`, `columns`, `left_out` and `pooled` have the form of the sections in schema.toml.
    `warnings` tells the user where the sites' tables disagree.
    """

    target: dict[str, Any]
    columns: list[dict[str, Any]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    pooled: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    time: dict[str, Any] | None = None
    rounds_means: bool = True

    @property
    def numeric_columns(self) -> list[str]:
        """The names of the numeric columns, whose sums the sites must send."""
        columns = filter(None, (*self.columns, self.target, self.time))
        return [each["name"] for each in columns if each["kind"] == "number"]

    def complete(self, total: Sequence[int]) -> Schema:
        """Return the finished schema, with each numeric column's mean and scale filled in.

        They come from the sites' counts, sums and sums of squares (`SiteSummary.sums`), added up.
        """
        scaling = {}
        constant = set()
        for index, name in enumerate(self.numeric_columns):
            start = index * INTEGERS_PER_COLUMN
            moments = decode_moments(total[start : start + INTEGERS_PER_COLUMN])
            scaling[name] = _mean_and_scale(moments)
            if not self.rounds_means:
                scaling[name]["mean"] = moments.mean
            if not moments.variance:
                constant.add(name)
        # Dates without a time have no hour, and those of a single year have no use for it.
        columns = [
            each for each in self.columns if not ("date" in each and each["name"] in constant)
        ]
        content = {
            "target": self.target | scaling.get(self.target["name"], {}),
            "columns": [column | scaling.get(column["name"], {}) for column in columns],
            "left_out": self.left_out,
            "pooled": self.pooled,
        }
        if self.time:
            content["time"] = self.time | scaling[self.time["name"]]
        return Schema.from_dict(content, "The sites' schema")


def schema_from_summaries(
    sites: Sequence[tuple[str, SiteSummary]], experiment: Experiment, *, is_public: bool = False
) -> tuple[Schema, list[str]]:
    """Build the schema, which says how columns become features, from summaries on one machine.

    `sites` has each site's name and column statistics. The function simulates the exchange between
    a server and real sites, and so gives the same schema. It also returns warnings on where the
    sites' tables disagree. Set `is_public` for a single table that is the server's own, whose
    category names need not be withheld.
    """
    name_limit = MAX_LISTED if is_public else unmatched_name_limit(len(sites))
    requests = [OutlineRequest()] * len(sites)
    while requests:
        outlines = [
            answer_outline_request(summary, request, name_limit)
            for (_, summary), request in zip(sites, requests, strict=True)
        ]
        requests = next_outline_requests(requests, outlines)
    names = [name for name, _ in sites]
    draft = draft_schema(list(zip(names, outlines, strict=True)), experiment)
    sums = [summary.sums(draft.numeric_columns) for _, summary in sites]
    total = [sum(values) for values in zip(*sums, strict=True)]
    return draft.complete(total), draft.warnings


def draft_schema(outlines: Sequence[tuple[str, Outline]], experiment: Experiment) -> SchemaDraft:
    """Decide which columns the model uses, and whether each holds numbers, categories or text.

    The input is each site's name and outline: the names, kinds and categories of its columns.
    """
    columns: dict[str, ColumnBySite] = {}
    settled = settle_kinds([outline for _, outline in outlines])
    outlines = [(site, outline) for (site, _), outline in zip(outlines, settled, strict=True)]
    for site, outline in sorted(outlines, key=lambda pair: pair[0]):
        for each in outline.columns:
            columns.setdefault(normalize_key(each.name), []).append((site, each))
    _check_named_columns_exist(experiment.table, columns)

    target = columns.pop(normalize_key(experiment.table.target or ""))
    # A regression's `age missing` compares with the mean age, so rounding would show in it.
    rounds_means = not experiment.is_regression
    draft = SchemaDraft(_draft_target(target, experiment), rounds_means=rounds_means)
    draft.warnings += _positive_warnings(target, split_names(experiment.table.positive))
    draft.warnings += _category_warnings(target)
    if time := experiment.table.time:
        _check_marks_events(draft.target, experiment)
        name = _column_name(columns.pop(normalize_key(time)))
        draft.time = add_rule({"name": name, "kind": "number"}, experiment.table)
    for _, column in sorted(columns.items()):
        name = _column_name(column)
        kinds = {each.kind for _, each in column}
        if reasons := [reason for kind, reason in LEFT_OUT_REASONS.items() if kind in kinds]:
            draft.left_out[name] = reasons[0]
        elif len(column) < len(outlines):
            draft.left_out[name] = "not at every site"
            lacking = sorted({site for site, _ in outlines} - {site for site, _ in column})
            draft.warnings.append(
                f"{name} is left out, as there is no such column at {format_list(lacking)}. If it "
                "has another name there, rename it so that all sites agree, and start a new run."
            )
        elif kinds == {"prose"}:
            draft.columns.append({"name": name, "kind": "text"})
        elif kinds & DATE_KINDS:
            _add_date_columns(draft, column, experiment)
        elif _is_numeric(column):
            draft.columns.append({"name": name, "kind": "number"})
        else:
            _add_category_column(draft, column)
    if not draft.columns:
        causes = format_list(f"{name} ({reason})" for name, reason in draft.left_out.items())
        raise InputError(f"No column is left to predict from. {causes}".strip())
    draft.warnings += _leakage_warnings(draft, [outline for _, outline in outlines])
    draft.target = add_rule(draft.target, experiment.table)
    draft.columns = [add_rule(column, experiment.table) for column in draft.columns]
    return draft


def _add_date_columns(draft: SchemaDraft, column: ColumnBySite, experiment: Experiment) -> None:
    """Add the year, month, weekday and hour of a column of dates, or the reason to leave it out."""
    name = _column_name(column)
    kinds = {each.kind for _, each in column}
    if has_first_defaults(experiment.to_dict()):
        draft.left_out[name] = "dates"
        return
    if kinds - DATE_KINDS - {"sparse"}:
        draft.left_out[name] = LEFT_OUT_REASONS["odd_dates"]
        return
    orders = kinds & DATE_ORDERS
    order = {"date_order": min(orders)} if len(orders) == 1 else {}
    is_unclear = "either_first" in kinds and not order
    if is_unclear:
        sites = format_list(site for site, each in column if each.kind == "either_first")
        draft.warnings.append(
            f"{name} gives no month or weekday, as its dates at {sites} may have the day or the "
            "month first. Write them with the year first, as in 2024-03-15."
        )
    for part, categories in DATE_PARTS.items():
        entry = {"name": part_name(name, part), "kind": "number", "date": name, "part": part}
        if not categories:
            draft.columns.append(entry)
        elif not is_unclear:
            draft.columns.append(entry | {"kind": "category", "categories": categories} | order)


def _add_category_column(draft: SchemaDraft, column: ColumnBySite) -> None:
    """Add a categorical column to the schema being built, or the reason to leave it out.

    Its categories are those whose names the sites have sent. Any other value gets features that are
    all zero, so the model treats all such values alike.
    """
    name = _column_name(column)
    named = _merge_categories(column)
    withholds_names = any(each.withholds_names for _, each in column)
    draft.warnings += _category_warnings(column)
    if named:
        categories = _merge_categories(column, limit=MAX_CATEGORIES)
        entry = {"name": name, "kind": "category", "categories": categories}
        draft.columns.append(entry | _as_written(each.categories for _, each in column))
        if len(named) > MAX_CATEGORIES:
            draft.pooled[name] = POOLED_RARE
        elif withholds_names:
            draft.pooled[name] = POOLED_UNSHARED if len(column) > 1 else POOLED_INFREQUENT
    elif withholds_names:
        draft.left_out[name] = NO_SHARED_CATEGORY
    else:
        draft.left_out[name] = (
            f"no site has {MIN_ROWS_TO_SHARE} values or {MIN_ROWS_TO_SHARE} rows of one category"
        )


def _check_named_columns_exist(settings: TableSettings, columns: dict[str, ColumnBySite]) -> None:
    """Raise InputError if a setting such as --ignore names a column that no site has."""
    named = {
        "target": [settings.target or ""],
        "ignore": split_names(settings.ignore),
        "categorical": split_names(settings.categorical),
        "numeric": split_names(settings.numeric),
        "missing": [name for name, _ in split_pairs(settings.missing)],
    }
    for setting, names in named.items():
        for name in names:
            if normalize_key(name) not in columns:
                hint = did_you_mean(name, columns)
                raise InputError(f"{setting} names {name}, and no site has that column.{hint}")


def _draft_target(column: ColumnBySite, experiment: Experiment) -> dict[str, Any]:
    """Decide whether the target is a number or a class."""
    classes = experiment.files.classes
    name = _column_name(column)
    kinds = {each.kind for _, each in column}
    if "ignored" in kinds:
        raise InputError(f"{name} is the target, and cannot also be ignored or name the sites.")
    categories = _merge_categories(column)
    written = _as_written(each.categories for _, each in column)
    if classes:
        return {"name": name, "kind": "category", "categories": classes.split(",")} | _as_written(
            [classes.split(",")]
        )
    if positive := split_names(experiment.table.positive):
        _check_positive_divides(name, categories, positive, bool(written))
        return {"name": name, "kind": "category", "categories": POSITIVE_CLASSES} | written
    has_integer_classes = "number" not in kinds and 0 < len(categories) <= MAX_INTEGER_CLASSES
    if _is_numeric(column) and not has_integer_classes:
        return {"name": name, "kind": "number"}
    if len(categories) < 2:
        found = f"only {categories[0]}" if categories else "none"
        raise InputError(
            f"{name} needs two classes with {MIN_ROWS_TO_SHARE} rows at some site, and has "
            f"{found}. Name its classes with --classes."
        )
    return {"name": name, "kind": "category", "categories": categories} | written


def _check_marks_events(target: dict[str, Any], experiment: Experiment) -> None:
    """Raise InputError unless it is certain which value of a survival model's target is the event.

    A guess would reverse every hazard ratio, as "living" sorts after "deceased".
    """
    classes = target.get("categories", ())
    is_named = experiment.table.positive or experiment.files.classes
    if len(classes) != 2 or not (is_named or tuple(map(category_key, classes)) in NO_AND_YES):
        raise InputError(
            f"With time, {target['name']} must say whether the event happened, and it has "
            f"{sanitize(format_list(classes)) or 'many numbers'}. Name the values that mean an "
            "event with --positive."
        )


def _check_positive_divides(
    name: str, categories: list[str], positive: list[str], as_written: bool
) -> None:
    """Raise InputError unless --positive names some of the target's classes, but not all."""
    key = normalize_key if as_written else category_key
    keys = set(map(key, positive))
    if len({key(each) in keys for each in categories}) < 2:
        raise InputError(
            f"positive is {format_list(positive)}, and the values of {name} with "
            f"{MIN_ROWS_TO_SHARE} rows at some site are: {format_list(categories, 20) or 'none'}. "
            "Name some of those, but not all. If one side is that rare, add --classes no,yes."
        )


def _positive_warnings(column: ColumnBySite, positive: list[str]) -> list[str]:
    """Warn if --positive names a value that no site reports, since it may be misspelt."""
    categories = _merge_categories(column)
    keys = set(map(category_key, categories))
    unseen = [value for value in positive if category_key(value) not in keys]
    if not unseen:
        return []
    return [
        f"positive names {format_list(unseen)}, which no site has in {MIN_ROWS_TO_SHARE} rows. "
        f"{_column_name(column)} has {format_list(categories, 20)}."
    ]


def _is_numeric(column: ColumnBySite) -> bool:
    """Return whether any site has numbers in a column. It is an error if another has words."""
    with_numbers = [site for site, each in column if each.kind in ("number", "code")]
    with_words = [site for site, each in column if each.kind == "category"]
    if with_numbers and with_words:
        raise InputError(
            f"{_column_name(column)} has numbers at {format_list(with_numbers)} and words at "
            f"{format_list(with_words)}. Write it in one way at all sites, or name it in "
            "--categorical, --numeric or --ignore."
        )
    return bool(with_numbers)


def _as_written(names_by_site: Iterable[Sequence[str]]) -> dict[str, Any]:
    """Return {"as_written": True} if a site has categories like 071 and 71, or else {}.

    By default, two spellings of one number are the same category. Adding the result to a column's
    schema keeps them apart.
    """
    has_clash = any(len(set(map(category_key, names))) < len(names) for names in names_by_site)
    return {"as_written": True} if has_clash else {}


def _merge_categories(column: ColumnBySite, limit: int | None = None) -> list[str]:
    """Return all sites' categories of a column: numbers in ascending order, then sorted words.

    With `limit`, only that many are kept: first those that are among the most frequent at some
    site, and then those that most sites have.
    """
    to_key = normalize_key if _as_written(each.categories for _, each in column) else category_key
    spellings: dict[str, list[str]] = {}
    first_block: dict[str, int] = {}
    for _, each in column:
        for position, name in enumerate(each.categories):
            key = to_key(name)
            spellings.setdefault(key, []).append(key if PLAIN_NUMBER.fullmatch(key) else name)
            first_block[key] = min(first_block.get(key, position), position // NAMES_PER_BLOCK)
    keys = sorted(spellings, key=lambda key: (first_block[key], -len(spellings[key]), key))[:limit]
    numbers = sorted(filter(PLAIN_NUMBER.fullmatch, keys), key=lambda key: (float(key), key))
    words = sorted(key for key in keys if not PLAIN_NUMBER.fullmatch(key))
    return [_most_common_spelling(spellings[key]) for key in (*numbers, *words)]


def _leakage_warnings(draft: SchemaDraft, outlines: Sequence[Outline]) -> list[str]:
    """Warn of target leakage: an input column that alone predicts the target almost perfectly.

    A column is reported if it does so at sites that together hold at least half of all rows.
    """
    rows: Counter[str] = Counter()
    for outline in outlines:
        for column in outline.columns:
            if column.predicts_target:
                rows[normalize_key(column.name)] += outline.rows
    total = sum(outline.rows for outline in outlines)
    names = dict.fromkeys(column.get("date", column["name"]) for column in draft.columns)
    return [
        f"{name} alone predicts {draft.target['name']} almost perfectly. If it is a copy of the "
        "target, or is known only afterwards, the scores are too good: leave it out with --ignore."
        for name in names
        if 2 * rows[normalize_key(name)] >= total > 0
    ]


def _code_warnings(column: ColumnBySite) -> list[str]:
    """Warn if a column has codes such as 071 and 0071, and say whether they count as one."""
    spellings: dict[str, set[str]] = {}
    for _, each in column:
        for name in filter(PLAIN_NUMBER.fullmatch, each.categories):
            spellings.setdefault(category_key(name), set()).add(name)
    if _as_written(each.categories for _, each in column):
        verdict = (
            "different categories, as one site has both. If they mean the same, write them alike"
        )
    else:
        verdict = "one category. If they differ, put a letter before each"
        for key, names in spellings.items():
            spellings[key] = {re.sub(r"\.0+$", "", name) for name in names}
    clashes = [sorted(names) for names in spellings.values() if len(names) > 1]
    return [
        f"{_column_name(column)} has {' and '.join(names)}, which count as {verdict}."
        for names in sorted(clashes)[:1]
    ]


def _category_warnings(column: ColumnBySite) -> list[str]:
    """Warn of up to three sites that seem to name a column's categories differently from the rest.

    For example, one site writes m and f where the others write male and female, or it writes 1
    and 2 where they write 0 and 1. A warning quotes only names that the schema has anyway.
    """
    keys_by_site = [set(each.hashes or map(category_key, each.categories)) for _, each in column]
    num_sites_with = Counter(key for keys in keys_by_site for key in keys)
    num_others = len(column) - 1
    warnings = []
    for (site, outline), keys in zip(column, keys_by_site, strict=True):
        if not 1 < len(keys) < len(num_sites_with):
            continue
        only_here = {key for key in keys if num_sites_with[key] == 1}
        lacks_common_category = num_others > 1 and any(
            count == num_others and key not in keys for key, count in num_sites_with.items()
        )
        # A category that is not listed at a site may only be rare there.
        is_complete = not outline.has_rare_categories
        are_others_complete = not any(
            each.has_rare_categories for _, each in column if each is not outline
        )
        all_differ = only_here == keys and (is_complete or are_others_complete)
        if all_differ or (
            only_here and lacks_common_category and is_complete and are_others_complete
        ):
            values = "some values"
            if not outline.withholds_names:
                values = sanitize(format_list(outline.categories, 4))
            warnings.append(
                f"{_column_name(column)} has {values} at {site}, and other values elsewhere. "
                "If they mean the same, write them alike."
            )
    return warnings[:3] + _code_warnings(column)


def _mean_and_scale(moments: Moments) -> dict[str, float]:
    """Return a column's mean and standard deviation, rounded so that people can read the schema.

    Both are rounded at the sixth significant digit of the standard deviation.
    """
    scale = math.sqrt(moments.variance)
    if scale <= max(1e-12 * abs(moments.mean), 1e-20):  # The column is constant.
        scale = max(abs(moments.mean), 1)
    decimals = 5 - math.floor(math.log10(scale))
    return {"mean": round(moments.mean, decimals) + 0.0, "scale": float(round(scale, decimals))}


def _column_name(column: ColumnBySite) -> str:
    """Return a column's name in the spelling that most sites use."""
    return _most_common_spelling(each.name for _, each in column)


def _most_common_spelling(spellings: Iterable[str]) -> str:
    """Return the most frequent of several strings. A tie goes to the one that sorts first."""
    counts = Counter(spellings)
    return min(counts, key=lambda spelling: (-counts[spelling], spelling))
