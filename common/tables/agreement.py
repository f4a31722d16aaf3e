"""From the sites' outlines and sums to the schema. The order of the sites makes no difference."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import InputError
from ..messages import ColumnOutline, Outline
from ..settings import Experiment
from ..settings.group import split_names
from ..text import did_you_mean, format_list, sanitize
from .cell_syntax import normalize_key
from .profile import MOST_CODES, Profile
from .schema import MAX_CATEGORIES, MIN_ROWS_TO_SHARE, PLAIN_NUMBER, Schema, category_key
from .schema_agreement import _mean_and_scale
from .site_summary import INTEGERS_PER_COLUMN, decode_moments

Told = list[tuple[str, ColumnOutline]]  # one column, as each site that has it describes it
REASONS = {
    "ignored": "as the settings say",
    "identifier": "looks like an identifier or a note",
    "text": "dates, or too many different values",
}


@dataclass
class Draft:
    """A schema but for its scales."""

    target: dict[str, Any]
    columns: list[dict[str, Any]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    @property
    def numbers(self) -> list[str]:
        """The columns whose sums it needs."""
        return [each["name"] for each in (*self.columns, self.target) if each["kind"] == "number"]

    def schema(self, total: Sequence[int]) -> Schema:
        """`total` is the sum of the sites' sums."""
        moments = (
            decode_moments(total[INTEGERS_PER_COLUMN * n : INTEGERS_PER_COLUMN * (n + 1)])
            for n in range(len(self.numbers))
        )
        scales = dict(zip(self.numbers, map(_mean_and_scale, moments), strict=True))
        *columns, target = (f | scales.get(f["name"], {}) for f in (*self.columns, self.target))
        content = {"target": target, "columns": columns, "left_out": self.left_out}
        return Schema.of(content, "The sites' schema")


def agree(sites: Sequence[tuple[str, Profile]], experiment: Experiment) -> tuple[Schema, list[str]]:
    """The schema and the warnings, where all sites are on one machine."""
    first = draft([(name, profile.outline) for name, profile in sites], experiment)
    sums = (profile.sums(first.numbers) for _, profile in sites)
    return first.schema([*map(sum, zip(*sums, strict=True))]), first.warnings


def draft(outlines: Sequence[tuple[str, Outline]], experiment: Experiment) -> Draft:
    """Each outline comes with its site's name."""
    settings, by_key = experiment.table, dict[str, Told]()
    for site, outline in sorted(outlines, key=lambda pair: pair[0]):
        for column in outline.columns:
            by_key.setdefault(normalize_key(column.name), []).append((site, column))
    for setting in "target", "ignore", "categorical":
        given = getattr(settings, setting)
        for name in [given] if setting == "target" else split_names(given):
            if normalize_key(name) not in by_key:
                raise InputError(
                    f"{setting} names {name}, and no site has that column.{did_you_mean(name, by_key)}"
                )

    target = by_key.pop(normalize_key(settings.target or ""))
    result = Draft(_target(target, experiment.files.classes))
    result.warnings += _disagreements(target)
    for _, told in sorted(by_key.items()):
        name, kinds = _name(told), {column.kind for _, column in told}
        if reasons := [reason for kind, reason in REASONS.items() if kind in kinds]:
            result.left_out[name] = reasons[0]
        elif len(told) < len(outlines):
            result.left_out[name] = "not at every site"
            lacking = sorted({site for site, _ in outlines} - {site for site, _ in told})
            result.warnings.append(
                f"{name} is left out, as {format_list(lacking)} has no such column."
            )
        elif kinds == {"prose"}:
            result.columns.append({"name": name, "kind": "text"})
        elif _has_numbers(told):
            result.columns.append({"name": name, "kind": "number"})
        elif 0 < len(categories := _categories(told)) <= MAX_CATEGORIES:
            result.columns.append({"name": name, "kind": "category", "categories": categories})
            result.warnings += _disagreements(told)
        else:
            rare = f"no site has {MIN_ROWS_TO_SHARE} values or {MIN_ROWS_TO_SHARE} rows of one category"
            result.left_out[name] = REASONS["text"] if categories else rare
    if not result.columns:
        causes = format_list(f"{name} ({reason})" for name, reason in result.left_out.items())
        raise InputError(f"No column is left to predict from. {causes}".strip())
    return result


def _target(told: Told, classes: str | None) -> dict[str, Any]:
    name, kinds = _name(told), {column.kind for _, column in told} - {"sparse"}
    if "ignored" in kinds:
        raise InputError(f"{name} is the target, and cannot also be ignored or name the sites.")
    if classes:
        return {"name": name, "kind": "category", "categories": classes.split(",")}
    has_numbers, found = _has_numbers(told), _categories(told)
    if has_numbers and ("number" in kinds or not 0 < len(found) <= MOST_CODES):
        return {"name": name, "kind": "number"}
    if len(found) < 2:
        raise InputError(
            f"{name} needs two classes with {MIN_ROWS_TO_SHARE} rows at some site, and has "
            f"{f'only {found[0]}' if found else 'none'}. Name its classes with --classes."
        )
    return {"name": name, "kind": "category", "categories": found}


def _has_numbers(told: Told) -> bool:
    numbers = [site for site, column in told if column.kind in ("number", "code")]
    words = [site for site, column in told if column.kind == "category"]
    if numbers and words:
        raise InputError(
            f"{_name(told)} has numbers at {format_list(numbers)} and words at {format_list(words)}. Write "
            "it in one way at all sites, or leave it out with --ignore."
        )
    return bool(numbers)


def _categories(told: Told) -> list[str]:
    """Numbers by their size, and then words by the alphabet."""
    spellings: dict[str, list[str]] = {}
    for name in (name for _, column in told for name in column.categories):
        spellings.setdefault(category_key(name), []).append(name)
    order = sorted(
        spellings, key=lambda k: (0, float(k), "") if PLAIN_NUMBER.fullmatch(k) else (1, 0, k)
    )
    return [_usual(spellings[key]) for key in order]


def _disagreements(told: Told) -> list[str]:
    """As when one site writes m and f, and the others male and female; or 1 and 2 for 0 and 1."""
    keys = [{*map(category_key, column.categories)} for _, column in told]
    sites = Counter(key for each in keys for key in each)

    def is_odd(own: set[str]) -> bool:
        alone = {key for key in own if sites[key] == 1}
        lacks_usual = any(n == len(keys) - 1 > 1 and key not in own for key, n in sites.items())
        return 1 < len(own) < len(sites) and (alone == own or (bool(alone) and lacks_usual))

    return [
        f"{_name(told)} has {sanitize(format_list(column.categories, 4))} at {site}, and other values "
        "elsewhere. If they mean the same, write them alike."
        for (site, column), own in zip(told, keys, strict=True)
        if is_odd(own)
    ][:3]


def _name(told: Told) -> str:
    return _usual(column.name for _, column in told)


def _usual(spellings: Iterable[str]) -> str:
    counts = Counter(spellings)
    return min(counts, key=lambda spelling: (-counts[spelling], spelling))
