"""Fill the template `report.html.jinja` with the text, tables and plots of a report."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from ...common.comparison import compared_metrics
from ...common.metric_info import describe_cases, metric_info
from ...common.settings import CUSTOM, PRIVATE
from ...common.text import format_command, format_list, pluralize
from ...server.coordination.participation_record import MAX_SHARDS_SHOWN
from ...server.evaluation.result_tables import RATIO_NAMES, ResultTable
from ...server.evaluation.scores import STANDARD_METRICS, extra_metrics, source_of
from ...server.monitoring.schema_summary import MAX_SCHEMA_WARNINGS, describe_schema
from ...server.monitoring.view import RunView
from . import attack, charts, participants
from .answer import describe_answer
from .effective_settings import is_switched_off, possibly_unused_settings, separate_options
from .labels import runs_ended_early
from .paper_table import results_table
from .runs import completed, used_settings
from .summary import ResultsSummary
from .summary_table import format_summary, result_columns

Table = Sequence[Sequence[str]]  # The first row is the header.

MAX_COLUMNS = 7  # Besides the first. More do not fit a sheet of paper.
# The plot that is shown beside a table of results, by the table's key.
TABLE_PLOTS = {"coefficients": "forest", "survival": "survival"}
PLOTS_WITH_OWN_SECTION = ("sites", "distances", *TABLE_PLOTS.values())
# What the columns of the tables of statistics mean, by their titles.
STATISTICS = {
    "estimate": "The term's coefficient. Above 0 it raises the prediction, and below 0 lowers it.",
    "standard error": "How much the estimate would vary between samples of this size.",
    **{
        name: f"The factor by which the term multiplies the {name.split()[0]}. 1 is no effect."
        for name in RATIO_NAMES.values()
    },
    "95% CI": "The range of values that agree with the data, at 95% confidence.",
    "p": "How likely an estimate this far from no effect would be if there were no effect.",
    "at risk": "The number of rows still followed, without the event, when the interval starts.",
    "survival": "The estimated share that has not had the event when the interval ends.",
}
SOURCES = {
    "test": ("test set", "Records that the server has, and that no client trained on."),
    "holdout": ("holdout", "Records that each site kept out of training, to score the model on."),
    "validation": ("validation set", "Records kept out of training, to choose the best round."),
}


@dataclass(frozen=True)
class RenderedPlot:
    """A plot as PNG and PDF, with its caption and a description for readers who cannot see it."""

    description: str
    caption: str
    png: bytes
    pdf: bytes

    @property
    def base64(self) -> str:
        """Return the image in the encoding that embeds it in an HTML page."""
        return base64.b64encode(self.png).decode()


def render_page(
    runs: Sequence[RunView],
    summary: ResultsSummary,
    plots: Mapping[str, RenderedPlot],
    *,
    with_plots: bool,
) -> str:
    """Return the content of report.html. Without `with_plots`, it says how to draw them."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["pluralize"] = pluralize
    environment.filters["split_columns"] = split_columns
    environment.filters["mark_attacker"] = partial(attack.mark_attacker, runs[0])
    is_single = len(runs) == 1
    return environment.get_template("report.html.jinja").render(
        summary=summary,
        with_plots=with_plots,
        plots=plots,
        table_plots=TABLE_PLOTS,
        other_plots=[plot for name, plot in plots.items() if name not in PLOTS_WITH_OWN_SECTION],
        columns=_shared_columns(runs),
        max_rows=MAX_SHARDS_SHOWN,
        **_shared_settings(runs),
        **(_run_context(runs[0], summary) if is_single else _comparison_context(runs, summary)),
    )


def split_columns(table: Table) -> list[Table]:
    """Split a wide table into narrower ones of equal width, each with the first column."""
    others = len(table[0]) - 1
    if others <= MAX_COLUMNS:
        return [table]
    width = math.ceil(others / math.ceil(others / MAX_COLUMNS))
    starts = range(1, others + 1, width)
    return [[[row[0], *row[start : start + width]] for row in table] for start in starts]


def _run_context(run: RunView, summary: ResultsSummary) -> dict[str, Any]:
    """Return the template variables for the report of a single run."""
    results = result_columns(summary.tables[0]) if run.outcome.is_complete else []
    # Plots and the tables of sites may show metrics that have no final value.
    plotted = (name for name in STANDARD_METRICS if name in run.metrics)
    shown = [*plotted, *extra_metrics([*run.metrics, *compared_metrics(run.comparison_rows or ())])]
    explained = {column.explanation for column in results}
    positive_class = run.schema.positive_class if run.schema else ""
    scores = []
    for column in results:
        cases = describe_cases(column.term, positive_class)
        note = f" It is measured {cases}." if cases else ""
        scores.append((column.title, column.cells[0], column.explanation + note))
    context: dict[str, Any] = {
        "title": run.name,
        "run": run,
        "report_command": format_command(["fedloom", "report", str(run.folder)]),
        "answer": describe_answer(run),
        "results": scores,
        "definitions": {
            info.label: info.explanation
            for info in map(metric_info, shown)
            if info.explanation not in explained
        }
        | _source_definitions([run]),
        "statistics": [(table, _definitions(table)) for table in run.tables.values()],
        "comparison": run.site_comparison,
        "departures": participants.describe_interruptions(run),
    }
    if run.update_distances:
        context["distances"] = {
            "paragraphs": attack.describe_distances(run),
            "table": attack.distance_table(run),
        }
    if run.outcome.round and not run.is_centralized:
        context["participants"] = {
            "unlogged_rounds": participants.format_ranges(participants.unlogged_rounds(run)),
            "table": participants.participant_table(run) if run.counted_by_round else None,
            "omitted_shards": max(run.experiment.data.clients - MAX_SHARDS_SHOWN, 0),
        }
    if run.rows and not run.is_centralized:
        context["privacy_statement"] = run.privacy_statement
    if run.rows and not all(map(charts.can_draw, run.classes)):
        # The browser may have a font for a class name that the plots can only number.
        labels = charts.class_labels(run.classes)
        context["class_labels"] = list(zip(labels, run.classes, strict=True))
    return context


def _source_definitions(runs: Sequence[RunView]) -> dict[str, str]:
    """Explain the kinds of data that the runs' scores were measured on."""
    found = {source_of(c) for run in runs for columns in run.metrics.values() for c in columns}
    return dict(pair for source, pair in SOURCES.items() if source in found)


def _definitions(table: ResultTable) -> dict[str, str]:
    """Explain the columns of a table of coefficients or of survival."""
    titles = table.rows[0][1:] if table.key in TABLE_PLOTS else ()
    return {title: STATISTICS[title] for title in titles if title in STATISTICS}


def _comparison_context(runs: Sequence[RunView], summary: ResultsSummary) -> dict[str, Any]:
    """Return the template variables for a report that compares several runs."""
    answer = list(summary.conclusion)
    # Runs on the same files have the same sites, although a run may have shortened their names.
    names: dict[Path | str, list[str]] = {}
    for run in runs:
        dataset = run.experiment.data.dataset
        key = run.folder if dataset in (CUSTOM, PRIVATE) else dataset
        names[key] = names.get(key) or list(filter(None, run.site_names))
    if sites := dict.fromkeys(name for each in names.values() for name in each):
        answer.append(f"The sites in these runs are {format_list(sites)}.")
    papers = (results_table(table, summary) for table in summary.tables)
    return {
        "title": f"{len(runs)} runs compared",
        "answer": answer,
        "score_tables": [
            (f"Scores on {table.scored_on}" if completed(runs) else "Runs", format_summary(table))
            for table in summary.tables
        ],
        "paper_tables": [paper for paper in papers if paper.header[1:]],
        "definitions": {
            column.term or column.title: column.explanation
            for table in summary.tables
            for column in result_columns(table)
        }
        | _source_definitions(runs),
        "ended_early": runs_ended_early(runs),
        "folders": _folder_table(runs, summary),
    }


def _folder_table(runs: Sequence[RunView], summary: ResultsSummary) -> Table:
    """Return a table of the run folders behind each row of the results, header first."""
    has_one_parent = len({run.folder.parent for run in runs}) == 1
    rows = [
        [label, ", ".join(run.folder.name if has_one_parent else str(run.folder) for run in group)]
        for table in summary.tables
        for label, group in table.groups.items()
    ]
    return [["settings", "folders"], *rows]


def _shared_columns(runs: Sequence[RunView]) -> dict[str, Any] | None:
    """Describe the input columns that runs on tabular data share, or return None for other data."""
    if not (schemas := [describe_schema(run.schema) for run in runs if run.schema]):
        return None
    shared = [entry for entry in schemas[0] if all(entry in other for other in schemas)]
    warnings = dict.fromkeys(text for run in runs for text in run.events.schema_warnings)
    return {
        "shared": shared,
        "differ": any(len(entries) > len(shared) for entries in schemas),
        "warnings": list(warnings)[:MAX_SCHEMA_WARNINGS],
    }


def _shared_settings(runs: Sequence[RunView]) -> dict[str, list[tuple[str, Any]]]:
    """Return the settings that all runs share, apart from those that a user's code may ignore."""
    all_values = [separate_options(run.experiment.to_dict()) for run in runs]
    used = {name for run in runs for name in used_settings(run)}
    uncertain = {name for run in runs for name in possibly_unused_settings(run.experiment)}
    shared = [
        ("rounds planned" if name == "rounds" else name, value)
        for name, value in all_values[0].items()
        if name in used and all(values.get(name) == value for values in all_values)
        if not is_switched_off(name, value)
    ]
    return {
        "settings": [(name, value) for name, value in shared if name not in uncertain],
        "uncertain_settings": [(name, value) for name, value in shared if name in uncertain],
    }
