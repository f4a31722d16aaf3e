"""The report: each picture as a PNG, and all of them in one page that needs no other file."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ...common.errors import InputError
from ...common.files import replace
from ...server.storage.tables import partition_csv
from . import plots
from .comparison import (
    StoredRun,
    by_label,
    default_target,
    read_run,
    readable,
    summarise,
    writing_to,
)

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 sans-serif; max-width: 54rem; margin: 2rem auto; padding: 0 1rem; }}
h1 {{ font-size: 1.4rem; overflow-wrap: anywhere; }}
img {{ display: block; max-width: 100%; margin: 2rem 0; }}
table {{ display: block; overflow-x: auto; border-collapse: collapse; }}
th, td {{ padding: .2rem 1.2rem .2rem 0; text-align: left; border-bottom: 1px solid #ddd; }}
</style>
<h1>{title}</h1>
{summary}
{pictures}
<h2>{settings_title}</h2>
{settings}
</html>
"""


def write_report(folders: Sequence[Path], out: Path, target: float | None = None) -> Path:
    runs = [read_run(folder) for folder in folders]
    target, groups, alone = target or default_target(runs), by_label(runs), len(runs) == 1
    with matplotlib.rc_context(plots.STYLE):
        drift = plots.bands(groups, "client_drift", "Distance between the clients' models")
        if alone:
            figures = {
                "curves": plots.curves(runs[0]),
                "holdout": plots.holdout(runs[0]),
                "partition": _partition(runs[0]),
                "class-accuracy": plots.class_accuracy(runs[0]),
                "drift": drift,
                "participation": plots.participation(runs[0]),
                "epsilon": plots.bands(groups, "epsilon", "Privacy spent"),
            }
        else:
            figures = {
                "accuracy": plots.bands(groups, runs[0].column("accuracy"), "Accuracy"),
                "loss": plots.bands(groups, runs[0].column("loss"), "Loss"),
                "rounds-to-target": plots.rounds_to_target(groups, target),
                "drift": drift,
                "epsilon": plots.bands(groups, "epsilon", "Privacy spent"),
                "layers": plots.layer_statistics(groups),
            }
        pictures = {name: _png(figure) for name, figure in figures.items() if figure}

    flats = [run.experiment.flat() for run in runs]
    shared = [(k, v) for k, v in flats[0].items() if all(flat.get(k) == v for flat in flats)]
    page = PAGE.format(
        title=escape(folders[0].resolve().name if alone else f"{len(runs)} runs compared"),
        summary=_table(readable(summarise(runs, [], target))),
        pictures="\n".join(
            f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
            for name, png in pictures.items()
        ),
        settings_title="Settings" if alone else "Settings that all share",
        settings=_table([("setting", "value"), *shared]),
    )
    with writing_to(out):
        for name, png in pictures.items():
            replace(out / f"{name}.png", png)
        replace(out / "report.html", page.encode(errors="replace"))
    return out / "report.html"


def write_partition(counts: Mapping[str, Sequence[int]], out: Path) -> None:
    if any(out.glob("checkpoint.*")):
        raise InputError(f"{out} holds a run, with its own partition.csv. Choose another --out.")
    with matplotlib.rc_context(plots.STYLE), writing_to(out):
        replace(out / "partition.csv", partition_csv(counts))
        replace(out / "partition.png", _png(plots.class_distribution(counts)))


def _partition(run: StoredRun) -> Figure | None:
    if run.experiment.mode.centralised or not any(map(any, run.counts.values())):
        return None
    return plots.class_distribution(run.counts)


def _png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png", dpi=110)
    return file.getvalue()


def _table(rows: Iterable[Sequence[object]]) -> str:
    lines = [
        "<tr>" + "".join(f"<t{'d' if index else 'h'}>{escape(str(cell))}" for cell in row)
        for index, row in enumerate(rows)
    ]
    return "<table>\n" + "\n".join(lines) + "\n</table>"
