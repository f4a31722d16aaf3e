"""Writing reports and summaries to a folder, without overwriting files that belong to others."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import FedloomError, InputError
from ...common.output_folder import OutputFolder, has_private_results, report_owner
from ...common.safe_csv import csv_bytes
from ...common.settings import Experiment
from ...server.monitoring.view import RunView
from ...server.storage.checkpoint import has_run
from .paper_table import paper_tables
from .summary import ResultsSummary
from .sweep_record import SWEEP_FILE, SweepRecord
from .table_formats import to_latex, to_markdown

SUMMARY_FILE = "summary.csv"

Notify = Callable[[str], None]  # Tells the user which files have been moved aside.


def check_report_folder(out: Path, runs: Sequence[tuple[Path, Experiment]]) -> None:
    """Raise InputError if the report on these runs may not be written to the folder `out`."""
    if has_run(out) and [folder.resolve() for folder, _ in runs] != [out.resolve()]:
        raise InputError(f"{out} holds a run, with its own report. Choose another --out.")
    summary = out / SUMMARY_FILE
    for _, experiment in runs:
        for data in filter(None, (Path(experiment.data.dataset), experiment.files.test_data)):
            if summary.exists() and data.exists() and summary.samefile(data):
                raise InputError(f"{summary} is the run's own data. Choose another --out.")


@contextmanager
def report_folder(out: Path, runs: Sequence[RunView], notify: Notify) -> Iterator[OutputFolder]:
    """Open the folder for a report. Only an older report on the same runs is overwritten."""
    sources = [(run.folder, run.experiment) for run in runs]
    check_report_folder(out, sources)
    with writing_to(report_files(out, sources, notify)) as folder:
        yield folder


def report_files(
    out: Path, runs: Sequence[tuple[Path, Experiment]], notify: Notify
) -> OutputFolder:
    """Return the output folder of the report on some runs, given each run's folder and settings."""
    is_private = any(has_private_results(experiment) for _, experiment in runs)
    return OutputFolder(out, report_owner(out, runs), is_private=is_private, notify=notify)


@contextmanager
def writing_to(folder: OutputFolder) -> Iterator[OutputFolder]:
    """Yield an output folder, and turn an OSError inside the block into a one-line error."""
    try:
        with folder:
            yield folder
    except OSError as error:
        path = error.filename2 or error.filename or folder.path
        raise FedloomError(f"Cannot write {path}: {error.strerror}.") from error


def write_summary(
    runs: Sequence[RunView], summary: ResultsSummary, out: Path, notify: Notify
) -> None:
    """Write summary.csv, summary.tex and summary.md of these runs into the folder `out`."""
    rows = summary.rows
    tables = paper_tables(summary)
    contents = {
        SUMMARY_FILE: csv_bytes(list(rows[0]), ([*row.values()] for row in rows)),
        "summary.tex": to_latex(tables, out.resolve().name).encode(),
        "summary.md": to_markdown(tables).encode(errors="replace"),
    }
    with report_folder(out, runs, notify) as folder:
        folder.claim(contents)
        for name, content in contents.items():
            folder.write(name, content)


def write_sweep_record(record: SweepRecord, out: Path, is_private: bool, notify: Notify) -> None:
    """Write sweep.json, which lists the runs of a sweep that its report should show.

    If the report needs no such list, an earlier file is removed.
    """
    with writing_to(OutputFolder(out, "sweep", is_private=is_private, notify=notify)) as folder:
        if record.is_needed:
            folder.write(SWEEP_FILE, record.model_dump_json(indent=1).encode())
        else:
            folder.remove([SWEEP_FILE])
