"""Write a report: each plot as PNG and PDF, and all of them in a self-contained report.html.

This module decides which plots and tables a report has. `report.html.jinja` lays them out.
"""

import base64
import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from ...common.errors import InputError
from ...common.output_folder import OutputFolder, has_private_results
from ...common.settings import Experiment
from ...common.text import format_list, pluralize
from ...server.coordination.participation_record import MAX_SHARDS_SHOWN
from ...server.evaluation.scores import (
    MAX_EXTRA_METRICS,
    STANDARD_METRICS,
    can_rank,
    extra_metrics,
    metric_of,
)
from ...server.monitoring.view import (
    MAX_SCHEMA_WARNINGS,
    OUTLIER_DISTANCE,
    RunView,
    describe_schema,
)
from ...server.storage.result_files import partition_csv, writers_csv
from . import charts, comparison_plots, run_plots, statistics_plots
from .diagnostic_plots import plot_calibration, plot_importance
from .effective_settings import possibly_unused_settings, separate_options
from .report_folder import Notify, report_folder, writing_to
from .runs import (
    completed,
    group_by_label,
    group_by_problem,
    make_comparable,
    read_run,
    runs_ended_early,
    used_settings,
)
from .summary import ResultsSummary, format_summary, summarize

Figures = dict[str, Figure | None]  # By the name of the PNG file, without its suffix.
Table = list[list[str]]  # The first row is the header.

DIAGNOSTIC_PLOTS = ("calibration", "importance")
# The plot that is shown beside a table of results, by the table's key.
TABLE_PLOTS = {"coefficients": "forest", "survival": "survival"}
REGRESSION_PLOTS = (*TABLE_PLOTS.values(), *DIAGNOSTIC_PLOTS, "sites", "curves", "partition")
MAX_PROBLEM_PLOTS = 12
# The names of all the plots that a report may write.
PLOT_NAMES = {
    *DIAGNOSTIC_PLOTS,
    *("curves", "holdout", "partition", "class-accuracy", "participation", "shards-by-round"),
    *("accuracy", "loss", "rounds-to-target", "layers", "drift", "epsilon", "sites"),
    *("distances", "rules", "clock", "personal", *TABLE_PLOTS.values()),
    *(f"figure-{number + 1}" for number in range(MAX_EXTRA_METRICS)),
    *(f"problem-{number + 1}" for number in range(MAX_PROBLEM_PLOTS)),
}


@dataclass(frozen=True)
class RenderedPlot:
    """A plot as PNG and PDF, with a description for readers who cannot see it."""

    description: str
    png: bytes
    pdf: bytes

    @property
    def base64(self) -> str:
        """Return the image in the encoding that embeds it in an HTML page."""
        return base64.b64encode(self.png).decode()


def write_report(
    folders: Sequence[Path], out: Path, target: float | None = None, notify: Notify = print
) -> Path:
    """Read run folders, write their report into `out`, and return the path of report.html."""
    runs = [read_run(folder) for folder in folders]
    return write_page(runs, summarize(runs, target), out, notify)


def write_page(
    runs: Sequence[RunView],
    summary: ResultsSummary,
    out: Path,
    notify: Notify = print,
    with_plots: bool = True,
) -> Path:
    """Write the plots and report.html of runs that are already read, and return the page's path."""
    runs = make_comparable(runs)
    first = runs[0]
    site_names = [*first.site_names, *(row["site"] for row in first.comparison_rows or ())]
    names_to_draw = [*first.classes, *site_names, *group_by_label(runs), *summary.extra_columns]
    if first.schema:
        names_to_draw += [column.name for column in first.schema.columns]
    names_to_draw += [row[0] for table in first.tables.values() for row in table.rows]
    with charts.report_style(names_to_draw):
        if len(runs) == 1:
            figures = _run_figures(first) if with_plots else {}
            context = _run_context(first, summary)
        else:
            figures = _comparison_figures(runs, summary)
            context = _comparison_context(runs, summary)
        plots = {
            name: RenderedPlot(
                str(figure.get_label()), charts.to_png(figure), charts.to_pdf(figure)
            )
            for name, figure in figures.items()
            if figure
        }
    in_own_sections = "sites", *DIAGNOSTIC_PLOTS, *TABLE_PLOTS.values()
    page = _template().render(
        table_plots={key: plots.get(name) for key, name in TABLE_PLOTS.items()},
        summary=summary,
        comparison_plot=plots.get("sites"),
        diagnostic_plots=[plots[name] for name in DIAGNOSTIC_PLOTS if name in plots],
        plots=[plot for name, plot in plots.items() if name not in in_own_sections],
        columns=_shared_columns(runs),
        max_rows=MAX_SHARDS_SHOWN,
        **_shared_settings(runs),
        **context,
    )
    contents = {f"{name}.png": plot.png for name, plot in plots.items()}
    contents |= {f"{name}.pdf": plot.pdf for name, plot in plots.items()}
    contents["report.html"] = page.encode(errors="replace")
    with report_folder(out, runs, notify) as folder:
        folder.claim(contents)
        outdated = PLOT_NAMES - plots.keys()
        folder.remove(f"{name}.{suffix}" for name in outdated for suffix in ("png", "pdf"))
        for name, content in contents.items():
            folder.write(name, content)
    return out / "report.html"


def write_partition(
    experiment: Experiment,
    counts: Mapping[str, Sequence[int]],
    out: Path,
    notify: Notify,
    writers: Sequence[str] = (),
) -> None:
    """Write how the data is split among clients, as partition.csv and partition.png.

    `counts` has the samples by class, then by shard. If the data is split by its real origin, such
    as the writer of each digit, writers.csv names each shard's source.
    """
    if any(out.glob("checkpoint.*")):
        raise InputError(f"{out} holds a run, with its own partition.csv. Choose another --out.")
    with charts.report_style([*counts, *writers]):
        table = partition_csv(counts)
        picture = charts.to_png(run_plots.plot_partition(counts, writers))
    files = {"partition.csv": table, "partition.png": picture}
    if writers:
        files["writers.csv"] = writers_csv(writers)
    is_private = has_private_results(experiment)
    folder = OutputFolder(out, f"partition {table!r}", is_private=is_private, notify=notify)
    with writing_to(folder):
        folder.claim(list(files))
        for name, content in files.items():
            folder.write(name, content)


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["pluralize"] = pluralize
    return environment.get_template("report.html.jinja")


def _run_figures(run: RunView) -> Figures:
    if not run.rows:
        return {}
    groups = group_by_label([run])
    # A description has each site's classes, which the counts then lack.
    has_counts = not (run.is_centralized or run.experiment.table.describe)
    has_partition = has_counts and any(map(any, run.counts.values()))
    figures = {
        "sites": run_plots.plot_site_comparison(run.comparison_rows or ()),
        "calibration": plot_calibration(run),
        "importance": plot_importance(run),
        "forest": statistics_plots.plot_forest(run),
        "survival": statistics_plots.plot_survival(run),
        "curves": run_plots.plot_learning_curves(run),
        "holdout": run_plots.plot_holdout_score(run),
        **_numbered(run_plots.plot_metric(run, metric) for metric in extra_metrics(run.metrics)),
        "partition": run_plots.plot_partition(run.counts, run.site_names)
        if has_partition
        else None,
        "class-accuracy": run_plots.plot_class_accuracy(run),
        "drift": comparison_plots.plot_client_drift(groups),
        "epsilon": comparison_plots.plot_privacy_spent(groups),
        "participation": run_plots.plot_participant_counts(run),
        "clock": comparison_plots.plot_score_by_time(groups),
        "distances": run_plots.plot_update_distances(run),
        "shards-by-round": run_plots.plot_counted_shards(run),
    }
    if run.experiment.is_regression:  # It is scored once, and every site is in every round.
        return {name: figure for name, figure in figures.items() if name in REGRESSION_PLOTS}
    return _deciding_metric_first(figures, run.main_metric, extra_metrics(run.metrics))


def _comparison_figures(runs: Sequence[RunView], summary: ResultsSummary) -> Figures:
    all_groups = group_by_label(runs)
    groups = {label: completed(group) for label, group in all_groups.items() if completed(group)}
    if not groups:
        return {}
    # The first run that has been scored decides whether test or holdout scores are plotted.
    scored = max(
        itertools.chain(*groups.values()),
        key=lambda run: any(can_rank(row, run.metric) for row in run.rows),
    )
    plot_mean_curves = comparison_plots.plot_mean_curves
    extra_columns = summary.extra_columns[:MAX_EXTRA_METRICS]
    rounds_to_target = None
    if summary.target:
        rounds_to_target = comparison_plots.plot_rounds_to_target(groups, summary.target)
    figures = {
        "rules": comparison_plots.plot_aggregators_by_attack(all_groups),
        "personal": comparison_plots.plot_personal_accuracy(groups),
        "clock": comparison_plots.plot_score_by_time(groups),
        "accuracy": plot_mean_curves(groups, scored.score_column("accuracy"), "Accuracy"),
        "loss": plot_mean_curves(groups, scored.score_column("loss"), "Loss"),
        **_numbered(plot_mean_curves(groups, column) for column in extra_columns),
        "rounds-to-target": rounds_to_target,
        "drift": comparison_plots.plot_client_drift(groups),
        "epsilon": comparison_plots.plot_privacy_spent(groups),
        "layers": comparison_plots.plot_layer_statistics(groups),
    }
    numbered_metrics = [metric_of(column) for column in extra_columns]
    figures = _deciding_metric_first(figures, scored.main_metric, numbered_metrics)
    return _problem_figures(runs, scored.score_column(scored.main_metric)) | figures


def _problem_figures(runs: Sequence[RunView], column: str) -> Figures:
    """Plot the methods' curves of one metric, with a figure for each experimental condition.

    A condition is, for example, how unevenly the data is split. With only one, nothing is plotted.
    """
    blocks = group_by_problem(completed(runs))
    compared = {
        heading: groups for heading, groups in blocks.items() if heading and len(groups) > 1
    }
    return {
        f"problem-{number}": comparison_plots.plot_mean_curves(
            groups, column, charts.wrap_label(heading, charts.LINE_LENGTH)
        )
        for number, (heading, groups) in enumerate(list(compared.items())[:MAX_PROBLEM_PLOTS], 1)
    }


def _deciding_metric_first(figures: Figures, metric: str, numbered: Sequence[str]) -> Figures:
    """Reorder a report's figures so that the plot of `metric`, which ranks the runs, comes first.

    `numbered` lists the metrics whose plots are named figure-1, figure-2 and so on. The order is
    unchanged if `metric` is not in that list, or is one of the STANDARD_METRICS.
    """
    if metric in STANDARD_METRICS or metric not in numbered:
        return figures
    name = f"figure-{numbered.index(metric) + 1}"
    return {name: figures[name]} | figures


def _numbered(figures: Iterable[Figure | None]) -> Figures:
    """Name the figures by number, because a user's metric name may not be a valid file name."""
    return {f"figure-{number}": figure for number, figure in enumerate(figures, 1)}


def _run_context(run: RunView, summary: ResultsSummary) -> dict[str, Any]:
    """Return the template variables for the report of a single run."""
    context: dict[str, Any] = {
        "title": run.name,
        "run": run,
        # The first two columns, the label and the number of runs, say nothing about one run.
        "results": [row[2:] for row in format_summary(summary)],
        "comparison": run.site_comparison,
    }
    if run.update_distances:
        context |= {"outliers": _outlier_table(run), "outlier_distance": OUTLIER_DISTANCE}
    if run.outcome.round and not run.is_centralized:
        context["participants"] = _participants(run)
    if run.rows and not run.is_centralized:
        context["privacy_statement"] = run.privacy_statement
    if run.rows and not all(map(charts.can_draw, run.classes)):
        # The browser may have a font for a class name that the plots can only number.
        context["class_labels"] = [
            (charts.class_label(name, index), name) for index, name in enumerate(run.classes)
        ]
    return context


def _comparison_context(runs: Sequence[RunView], summary: ResultsSummary) -> dict[str, Any]:
    """Return the template variables for a report that compares several runs."""
    return {
        "title": f"{len(runs)} runs compared",
        "results": format_summary(summary),
        "winners": [index for index, row in enumerate(summary.rows) if row["winner"]],
        "ended_early": runs_ended_early(runs),
    }


def _outlier_table(run: RunView) -> Table:
    attack = run.experiment.attack
    table = [["shard", "far in", "median distance", "attacks in this study"]]
    for shard, times in list(run.outlier_counts.items())[:MAX_SHARDS_SHOWN]:
        distances = run.update_distances[shard]
        table.append(
            [
                str(shard),
                f"{times} of {pluralize(len(distances), 'round')}",
                f"{statistics.median(distances.values()):.3g}",
                "yes" if attack.is_attacker(shard) else "no",
            ]
        )
    return [row[:-1] for row in table] if attack.attack == "none" else table


def _participants(run: RunView) -> dict[str, Any]:
    """Return the template variables for the section on who took part."""
    rounds = range(1, run.outcome.round + 1)
    return {
        "unlogged_rounds": _format_ranges(n for n in rounds if n not in run.counted_by_round),
        "table": _participant_table(run) if run.counted_by_round else None,
        "omitted_shards": max(run.experiment.data.clients - MAX_SHARDS_SHOWN, 0),
    }


def _participant_table(run: RunView) -> Table:
    events = run.events
    rows = []
    for shard in range(min(run.experiment.data.clients, MAX_SHARDS_SHOWN)):
        clients = events.client_names.get(shard, [])
        site = run.site_names[shard] if run.site_names else ""
        # The site is named too if its data was held by a client of another name.
        row = {"shard": f"{shard}: {site}" if site and site not in clients else str(shard)}
        if events.client_names:
            row["held by"] = format_list(
                f"{name} (turned away: {cause})"
                if (cause := events.rejections.get((shard, name)))
                else name
                for name in clients
            )
        if any(events.vouched.values()):
            vouched = (name for name in clients if events.vouched[shard, name])
            row["vouched for by an invite"] = format_list(vouched) or "nobody"
        rounds = (number for number, counted in run.counted_by_round.items() if shard in counted)
        row["rounds in which its update counted"] = _format_ranges(rounds) or "none"
        rows.append(row)
    return [list(rows[0]), *(list(row.values()) for row in rows)]


def _format_ranges(numbers: Iterable[int]) -> str:
    """Format ascending numbers as ranges: 1, 2, 3 and 7 become "1-3, 7"."""
    # Within a range, the difference between a number and its index is constant.
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in group] for _, group in groups)
    return ", ".join(f"{r[0]}-{r[-1]}" if len(r) > 1 else f"{r[0]}" for r in ranges)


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
    ]
    return {
        "settings": [(name, value) for name, value in shared if name not in uncertain],
        "uncertain_settings": [(name, value) for name, value in shared if name in uncertain],
    }
