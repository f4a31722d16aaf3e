"""Format the statistical results of a run on tabular data as tables for people to read.

The results are summary statistics of the columns, regression coefficients, boosted trees and the
survival curve. The terminal, the dashboard and the report all show these tables. The CSV files have
every row and digit.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...common.description.table import ALL_SITES
from ...common.events import EventBus
from ...common.job import Row
from ...common.short_names import shorten_names
from ...common.text import format_list, pluralize

MAX_ROWS = 150
MAX_GROUPS = 11  # The pooled rows and ten sites.
MAX_WARNINGS = 20
MAX_TERMINAL_ROWS = 60
MAX_TERMINAL_COLUMNS = 8
MAX_TERMINAL_CELL = 44
WITHHELD = "*"
RATIO_NAMES = {
    "binomial": "odds ratio",
    "multinomial": "odds ratio",
    "poisson": "rate ratio",
    "cox": "hazard ratio",
}
CELL_FORMAT = "A cell is a mean (standard deviation), or a count (share of the rows)."
WITHHELD_NOTE = (
    f"{WITHHELD} is withheld: it covers fewer than five rows, or would let such a figure be worked "
    "out. A mean whose count is withheld is rounded."
)


@dataclass(frozen=True)
class ResultTable:
    """A table of results, such as regression coefficients, as text with explanatory notes."""

    key: str  # A fixed name, such as "coefficients".
    title: str
    file: str  # The file in the run folder that has all of the table, if one does.
    rows: list[list[str]]  # The first is the header.
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    legend: Sequence[str] = ()  # Those notes that the run has not printed before.

    def text_lines(self) -> list[str]:
        """Return the table as aligned lines for a terminal, without what does not fit one."""
        header, *body = (row[:MAX_TERMINAL_COLUMNS] for row in self.rows[: MAX_TERMINAL_ROWS + 1])
        names = shorten_names([row[0] for row in body], MAX_TERMINAL_CELL)
        rows = [shorten_names(header, MAX_TERMINAL_CELL)]
        rows += [[name, *row[1:]] for name, row in zip(names, body, strict=True)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
            for row in rows
        ]
        if len(rows) < len(self.rows) or len(widths) < len(self.rows[0]):
            lines.append(f"The rest is in {self.file}.")
        return lines


def result_tables(results: Mapping[str, Any]) -> dict[str, ResultTable]:
    """Return a run's result tables so far, such as its regression coefficients, by key.

    `results` are the notes that are stored in the run's checkpoint.
    """
    tables = []
    if description := results.get("description"):
        tables.append(_description_by_site(results["description.csv"], description))
        if description["outcomes"]:
            tables.append(_description_by_outcome(description))
    if coefficients := results.get("coefficients.csv"):
        tables.append(_coefficients(coefficients, results["fit"]))
    if "trees" in results.get("fit", {}):
        tables.append(_trees(results["fit"]))
    if survival := results.get("survival"):
        tables.append(_survival(results.get("survival.csv", []), survival))
    return {table.key: table for table in tables}


def announce_table(table: ResultTable, events: EventBus, notes: Sequence[str] = ()) -> None:
    """Print a table of results in the terminal, followed by the given notes and its warnings."""
    lines = [*table.text_lines(), *notes]
    events.emit("table", f"{table.title} ({table.file}):", lines=lines)
    for warning in table.warnings:
        events.emit("warning", f"Warning: {warning}", about=table.key)


def _trees(fit: Mapping[str, Any]) -> ResultTable:
    rows = [["trees", "leaves"], [f"{fit['trees']:,}", f"{fit['leaves']:,}"]]
    if "best_round" in fit:
        rows[0] += ["lowest validation loss", "in round"]
        rows[1] += [f"{fit['best_loss']:.4g}", str(fit["best_round"])]
    return ResultTable("trees", "Boosted trees", "", rows, fit["messages"])


def _description_by_site(rows: Sequence[Row], description: Mapping[str, Any]) -> ResultTable:
    sizes = description["sites"]
    cells, notes = _describe_groups(rows, dict(list(sizes.items())[:MAX_GROUPS]))
    if len(sizes) > MAX_GROUPS:
        notes.append(f"description.csv has {pluralize(len(sizes) - MAX_GROUPS, 'more site')}.")
    title = "Description by site"
    if list(sizes) == [ALL_SITES]:
        title = "Description"
        notes.append("With secure aggregation, or over 100 sites, no single site is described.")
    warnings = description["warnings"][:MAX_WARNINGS]
    return ResultTable("description", title, "description.csv", cells, notes, warnings)


def _description_by_outcome(description: Mapping[str, Any]) -> ResultTable:
    cells, notes = _describe_groups(description["by_outcome"], description["outcomes"])
    target = description["target"]
    cells[0][1:] = [f"{target} = {name}" for name in cells[0][1:]]
    return ResultTable("outcomes", "Description by outcome", "", cells, notes)


def _describe_groups(
    rows: Sequence[Row], sizes: Mapping[str, int]
) -> tuple[list[list[str]], list[str]]:
    """Format summary statistics of the data, such as means and counts, for groups of rows.

    `rows` come from description.csv, and `sizes` has the size of each group, such as a site.
    Returns a table with a column for each group, and notes on it.
    """
    with_levels = {row["column"] for row in rows if row["level"]}
    lines: dict[tuple[str, int, str], dict[str, str]] = defaultdict(dict)
    for row in rows:
        if not (size := sizes.get(row["site"])):
            continue
        column, site = row["column"], row["site"]
        if row["level"]:
            lines[column, 0, f"{column}={row['level']}"][site] = _format_count(row["count"], size)
            continue
        if column not in with_levels:
            lines[column, 0, column][site] = _format_moments(row)
        lines[column, 1, f"{column} missing"][site] = _format_count(row["missing"], size)

    place = {name: index for index, name in enumerate(dict.fromkeys(key[0] for key in lines))}
    table = [
        [label, *(lines[column, is_missing, label].get(group, "") for group in sizes)]
        for column, is_missing, label in sorted(lines, key=lambda key: (place[key[0]], key[1]))
        if not is_missing or set(lines[column, is_missing, label].values()) != {"0"}
    ]
    notes = [CELL_FORMAT]
    if any(WITHHELD in row[1:] for row in table):
        notes.append(WITHHELD_NOTE)
    head = [["", *sizes], ["rows", *(f"{size:,}" for size in sizes.values())]]
    return head + table[:MAX_ROWS], notes + _omitted(table)


def _format_count(count: int | None, size: int) -> str:
    if count is None:
        return WITHHELD
    return f"{count:,} ({count / size:.0%})" if count else "0"


def _format_moments(row: Row) -> str:
    """Format a column's mean and standard deviation, as in "52.3 (11.8)".

    The standard deviation normally gets three significant digits, and the mean gets the same number
    of decimals.
    """
    mean, sd = row["mean"], row["sd"]
    if mean is None:
        return "" if row["count"] == 0 else WITHHELD
    if row["count"] is None or not 1e-4 < sd < 1e9:  # No digits are added to a rounded mean.
        return f"{mean:g} ({sd:g})"
    decimals = max(2 - math.floor(math.log10(sd)), 0)
    return f"{mean:,.{decimals}f} ({sd:,.{decimals}f})"


def _coefficients(rows: Sequence[Row], fit: Mapping[str, Any]) -> ResultTable:
    ratio_name = RATIO_NAMES.get(fit["family"])
    show = _format_ratio if ratio_name else format_estimate
    lines = []
    for row in in_readable_units(rows, fit):
        line = {"term": row["term"], "estimate": format_estimate(row["estimate"])}
        if (error := row["std_error"]) is not None:
            line["standard error"] = format_estimate(error)
        value, low, high = on_display_scale(row, fit["family"])
        if ratio_name:
            line[ratio_name] = show(value)
        if error is not None:
            line["95% CI"] = f"{show(low)} to {show(high)}"
        if (p_value := row["p_value"]) is not None:
            line["p"] = "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
        lines.append(line)
    fullest = max(lines, key=len)
    header = list(fullest)
    table = [[line.get(name, "") for name in header] for line in lines]
    legend = []
    if outcome := fit.get("outcome"):
        legend.append(f"The {ratio_name or 'estimate'}s are for {outcome}.")
    if "95% CI" in header:
        legend.append(f"95% CI is the 95% confidence interval of the {ratio_name or 'estimate'}.")
    if references := dict.fromkeys(fit.get("references", {}).values()):
        legend.append(f"Reference levels: {format_list(references, MAX_ROWS)}.")
    if fit.get("units"):
        legend.append("coefficients.csv has every estimate per 1 of its column's own unit.")
    notes = [
        *legend,
        *fit["messages"],
        "A number's estimate is for one more of its own unit, unless its row names another. A "
        "category's is against the reference level, which has no row.",
        *_omitted(table),
    ]
    cells = [header, *table[:MAX_ROWS]]
    return ResultTable("coefficients", "Coefficients", "coefficients.csv", cells, notes, (), legend)


def is_intercept(term: str) -> bool:
    """Return whether a term in coefficients.csv is the intercept of the model or of a class."""
    return term.rpartition(": ")[2] == "intercept"


def in_readable_units(rows: Sequence[Row], fit: Mapping[str, Any]) -> list[Row]:
    """Rescale regression coefficients that would be too small or too large to read.

    A coefficient is the effect of raising a column by 1. For a column with very large or very small
    values, the effect of another power of ten is shown, with a label such as "income, per 1,000".
    """
    converted = []
    for row in rows:
        changes = {}
        if unit := fit.get("units", {}).get(row["term"]):
            scaled = ("estimate", "std_error", "low", "high")
            changes = {name: row[name] * unit for name in scaled if row[name] is not None}
            power = round(math.log10(unit))
            text = f"{unit:,.{max(-power, 0)}f}" if abs(power) <= 6 else f"1e{power}"
            changes["term"] = f"{row['term']}, per {text}"
        converted.append(row | changes)
    return converted


def on_display_scale(row: Row, family: str) -> tuple[float, float, float]:
    """Return a regression coefficient and its confidence limits in the form that is shown.

    They are converted to ratios, such as odds ratios, if that kind of regression has them. A value
    that the row lacks is NaN.
    """
    estimate, low, high = (
        math.nan if row[n] is None else row[n] for n in ("estimate", "low", "high")
    )
    if family not in RATIO_NAMES:
        return estimate, low, high
    return _exp(estimate), _exp(low), _exp(high)


def format_effect(row: Row, family: str) -> str:
    """Format a coefficient as it is shown, with its interval, as in "1.04 (1.02 to 1.06)".

    A ratio close to 1 gets more digits, so that the reader can tell on which side of 1 it is.
    """
    numbers = on_display_scale(row, family)
    gap = min(abs(number - 1) for number in numbers) if family in RATIO_NAMES else 1
    digits = 3 if gap >= 0.005 else 4 if gap >= 0.0005 else 5
    value, low, high = (format_estimate(number, digits) for number in numbers)
    return f"{value} ({low} to {high})" if low else f"{value} (no interval)"


def _exp(value: float) -> float:
    return math.inf if value > 700 else math.exp(value)


def _format_ratio(ratio: float) -> str:
    """Format a ratio such as an odds ratio. That of an intercept may overflow or underflow."""
    if ratio > 1e99:
        return ">1e+99"
    return "<1e-99" if ratio < 1e-99 else format_estimate(ratio)


def format_estimate(value: float | None, digits: int = 4) -> str:
    """Format a number to this many significant digits, with any zeros at their end."""
    if value is None or math.isnan(value):
        return ""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:#.{digits}g}".removesuffix(".")


def _survival(rows: Sequence[Row], survival: Mapping[str, Any]) -> ResultTable:
    table = [[survival["time"], "at risk", "events", "survival", "95% CI"]]
    start = "up"
    for row in rows:
        end = f"{row['time']:,.10g}"
        counts = [f"{start} to {end}", f"{row['at_risk']:,}", f"{row['events']:,}"]
        start = end
        table.append([*counts, f"{row['survival']:.1%}", f"{row['low']:.1%} to {row['high']:.1%}"])
    warnings = survival.get("warnings", ())
    return ResultTable("survival", "Survival", "survival.csv", table, survival["notes"], warnings)


def _omitted(table: Sequence[object]) -> list[str]:
    """Return a sentence that says how many of a table's rows are not shown, if any are not."""
    omitted = len(table) - MAX_ROWS
    return [f"The table leaves out {pluralize(omitted, 'more row')}."] if omitted > 0 else []
