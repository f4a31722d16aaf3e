"""Writing a run's own report when it ends, whether it has finished, failed or been interrupted.

The report is read from the run folder, as `fedloom report` reads it. A report that cannot be
written is only a warning, so that it never hides the run's result or its error.
"""

from collections.abc import Callable
from pathlib import Path

from ..common.errors import FedloomError
from ..common.output_folder import REPORT_PAGE
from ..server.run import Run
from ..server.storage.checkpoint import has_run

Log = Callable[[str], None]


def write_run_report(run: Run, log: Log, *, with_plots: bool = True) -> Path | None:
    """Write the report of a run that has ended, and return its path, or None if there is none."""
    folder = run.folder.path
    if not (run.folder.output.report and run.folder.is_ours()):
        return None
    try:
        from .reports.report import write_page
        from .reports.runs import read_run
        from .reports.summary import summarize

        view = read_run(folder, has_ended=True)
        return write_page([view], summarize([view]), folder, log, with_plots=with_plots)
    except Exception as error:
        cause = str(error) if isinstance(error, FedloomError) else f"The report failed: {error!r}."
        log(f"{cause} Write it later with `fedloom report`.")
        return None


def report_failure(run: Run, error: Exception, log: Log) -> Path | None:
    """Store the error that has ended a run, write its report, and return the report's path."""
    if _is_stored_run_unchanged(run):
        return None
    if not run.finished and run.participation_record.error is None:
        run.events.emit("error", str(error), error=type(error).__name__)
    run.folder.stop_writing()
    # The page comes first, in case the plots fail or the process is stopped while they are drawn.
    page = write_run_report(run, log, with_plots=False)
    if page and run.checkpoint.metrics:
        write_run_report(run, log)
    return page


def report_interruption(run: Run, signal_name: str, log: Log) -> Path | None:
    """Store that a run was stopped, as by "Ctrl-C", and quickly write a report without plots."""
    if _is_stored_run_unchanged(run):
        return None
    record_interruption(run, signal_name)
    return write_run_report(run, log, with_plots=False)


def record_interruption(run: Run, signal_name: str) -> None:
    """Record an interruption, such as Ctrl-C, in a run's event log, and flush its files."""
    if not (run.finished or _is_stored_run_unchanged(run)):
        run.events.emit("interrupt", f"Interrupted by {signal_name}.", signal=signal_name)
    run.folder.stop_writing()


def _is_stored_run_unchanged(run: Run) -> bool:
    """Return whether any report in the folder still holds, since nothing has happened after it."""
    if not run.has_started:
        return has_run(run.folder.path)
    return run.finished and (run.folder.path / REPORT_PAGE).exists()
