"""Write a report: each plot as PNG and PDF, and all of them in a self-contained report.html.

`plot_selection.py` decides which plots a report has, and `page.py` what the page says.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...common.errors import InputError
from ...common.output_folder import OutputFolder, has_private_results
from ...common.settings import Experiment
from ...server.monitoring.view import RunView
from ...server.storage.result_files import partition_csv, writers_csv
from . import charts
from .client_plots import plot_partition
from .page import RenderedPlot, render_page
from .plot_selection import CAPTIONS, PLOT_NAMES, comparison_figures, run_figures
from .report_folder import Notify, report_folder, writing_to
from .scoring_data import make_comparable
from .summary import ResultsSummary


def write_page(
    runs: Sequence[RunView],
    summary: ResultsSummary,
    out: Path,
    notify: Notify = print,
    with_plots: bool = True,
) -> Path:
    """Write the plots and report.html of these runs into `out`, and return the page's path.

    Drawing takes most of the time, so a program that must end quickly leaves out the plots.
    """
    runs = make_comparable(runs)
    with charts.report_style(_names_to_draw(runs[0], summary)):
        figures = {}
        if with_plots:
            figures = run_figures(runs[0]) if len(runs) == 1 else comparison_figures(runs, summary)
        plots = {
            name: RenderedPlot(
                description=str(figure.get_label()),
                caption=CAPTIONS.get(name, ""),
                png=charts.to_png(figure),
                pdf=charts.to_pdf(figure),
            )
            for name, figure in figures.items()
            if figure
        }
        page = render_page(runs, summary, plots, with_plots=with_plots)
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
        picture = charts.to_png(plot_partition(counts, writers))
    files = {"partition.csv": table, "partition.png": picture}
    if writers:
        files["writers.csv"] = writers_csv(writers)
    is_private = has_private_results(experiment)
    folder = OutputFolder(out, f"partition {table!r}", is_private=is_private, notify=notify)
    with writing_to(folder):
        folder.claim(list(files))
        for name, content in files.items():
            folder.write(name, content)


def _names_to_draw(run: RunView, summary: ResultsSummary) -> list[str]:
    """Return the names that users have chosen, for which the plots need fonts."""
    names = [*run.classes, *run.site_names, *(row["site"] for row in run.comparison_rows or ())]
    names += [name for names in run.events.client_names.values() for name in names]
    for table in summary.tables:
        names += [table.scored_on, *table.groups, *table.extra_columns]
    if run.schema:
        names += [column.name for column in run.schema.columns]
    return names + [row[0] for table in run.tables.values() for row in table.rows]
