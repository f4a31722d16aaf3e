"""Views of runs that never took place, made from rows and events."""

from pathlib import Path

from fedloom.common.settings import Experiment
from fedloom.lab.reports.report import write_page
from fedloom.lab.reports.runs import read_run
from fedloom.lab.reports.summary import summarize
from fedloom.lab.reports.summary_table import format_summary
from fedloom.server.coordination.participation_record import ParticipationRecord
from fedloom.server.monitoring.outcome import RunOutcome
from fedloom.server.monitoring.view import RunView


def make_view(settings, rows, log=(), **fields):
    """Return the view of a stored run with these settings, metric rows and events."""
    experiment = Experiment.from_values(settings)
    events = ParticipationRecord.replay(experiment.data.clients, log)
    outcome = RunOutcome.of(experiment, rows, events)
    return RunView(Path("run"), experiment, outcome, tuple(rows), events, **fields).redact()


def table_of(summary):
    """Return the one table of a summary as rows of text, header first."""
    [table] = summary.tables
    return format_summary(table)


def write_report(folders, out):
    """Write the report of stored runs into `out`, and return the path of its page."""
    runs = [read_run(folder) for folder in folders]
    return write_page(runs, summarize(runs), out)
