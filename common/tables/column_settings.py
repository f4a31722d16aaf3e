"""Translates between a schema and the settings that say how a table's columns are read.

Before there is a schema, the sites read their tables by --missing, --not-missing and --numeric.
The schema then stores the same rules, so that `predict` needs no settings.
"""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..settings import TableSettings
from ..settings.defaults import has_first_defaults
from ..settings.group import split_names, split_pairs
from .cell_syntax import CellRule, is_missing_marker, normalize_key
from .schema import Schema, category_key


def cell_rules(settings: TableSettings) -> dict[str, CellRule]:
    """Return how each column's cells are parsed under --missing, --not-missing and --numeric.

    The result is keyed by the columns' normalized names.
    """
    missing: dict[str, tuple[str, ...]] = {}
    for name, value in split_pairs(settings.missing):
        key = normalize_key(name)
        missing[key] = (*missing.get(key, ()), value)
    numeric = set(map(normalize_key, split_names(settings.numeric)))
    not_missing = {normalize_key(settings.target or ""): tuple(split_names(settings.not_missing))}
    return {
        key: CellRule(missing.get(key, ()), not_missing.get(key, ()), drop_symbols=key in numeric)
        for key in {*missing, *numeric, *not_missing}
    }


def add_rule(column: dict[str, Any], settings: TableSettings) -> dict[str, Any]:
    """Return a column's entry in a table's schema, with its settings for parsing cells added."""
    key = normalize_key(column.get("date", column["name"]))
    rule = cell_rules(settings).get(key, CellRule())
    is_target = key == normalize_key(settings.target or "")
    fields = {
        "missing": rule.missing,
        "drop_symbols": rule.drop_symbols,
        "positive": is_target and split_names(settings.positive),
    }
    return column | {name: value for name, value in fields.items() if value}


def classes_named_like_missing(settings: Mapping[str, Any], schema: Schema | None) -> list[str]:
    """Return the classes, such as NA, that the user has named and that would be read as missing."""
    if has_first_defaults(settings):
        return []
    if schema:
        return list(schema.target.rule(is_target=True).not_missing)
    named = split_names(settings.get("positive") or settings.get("classes"))
    return list(filter(is_missing_marker, named))


def add_schema_settings(schema: Schema, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings with those that a schema file implies. Raise InputError on a conflict."""
    columns = schema.all_columns
    implied = {
        "target": schema.target.name,
        "time": schema.time and schema.time.name,
        "text": schema.is_text and schema.columns[0].name,
        "positive": schema.target.positive,
        "missing": {each.source: each.missing for each in columns if each.missing},
        "numeric": [each.name for each in columns if each.drop_symbols],
    }
    table = TableSettings.from_values({name: value for name, value in implied.items() if value})
    settings = table.model_dump(exclude_unset=True) | dict(settings)
    for name, is_in_conflict in _conflicts(schema, settings).items():
        if is_in_conflict:
            raise InputError(
                f"{name} is {settings[name]}, and {settings['schema']} says otherwise. "
                "Change one of them."
            )
    return settings


def _conflicts(schema: Schema, settings: Mapping[str, Any]) -> dict[str, bool]:
    """Return, for each setting that a schema file can contradict, whether this one does."""

    def keys(setting: str) -> list[str]:
        return list(map(normalize_key, split_names(settings.get(setting))))

    def differs(setting: str, values: tuple[str, ...]) -> bool:
        given = list(map(category_key, split_names(settings.get(setting))))
        return setting in settings and given != list(map(category_key, values))

    kinds = {
        column.source_key: "date" if column.date else column.kind for column in schema.all_columns
    }
    rules = cell_rules(TableSettings.from_values(settings))
    return {
        "target": normalize_key(settings["target"]) != schema.target.key,
        "time": "time" in settings and keys("time") != [schema.time and schema.time.key],
        "text": "text" in settings and kinds.get(normalize_key(settings["text"])) != "text",
        "pretrained": "pretrained" in settings and not schema.is_text,
        "ignore": any(key in kinds for key in keys("ignore")),
        "site_column": normalize_key(settings.get("site_column", "")) in kinds,
        "categorical": any(kinds.get(key) in ("number", "date") for key in keys("categorical")),
        "numeric": any(kinds.get(key) in ("category", "date") for key in keys("numeric")),
        "classes": differs("classes", schema.target.categories),
        "positive": differs("positive", schema.target.positive),
        "missing": any(
            set(rules.get(column.source_key, CellRule()).missing) != set(column.missing)
            for column in schema.all_columns
        ),
    }
