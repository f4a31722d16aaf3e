"""Build the view of a live run."""

from ...common.tasks.table_scores import POOLED
from ..run import Run
from . import status
from .view import LiveState, RunView


def view_of(run: Run, *, with_clients: bool = True) -> RunView:
    """Return the view of a run as it stands now."""
    problem = run.problem
    wait = run.driver.waiting_for()
    live = LiveState(
        snapshot=status.snapshot(run, with_clients=with_clients),
        introduction=status.introduction(run),
        is_trained=run.trained,
        lacks_clients=bool(wait and wait.on == "clients"),
        writes_report=run.record.output.report,
        pooled_metrics=POOLED if problem.task.pooling else (),
    )
    return RunView.build(
        run.record.folder.path,
        run.experiment,
        run.checkpoint,
        run.absentees,
        schema=problem.schema,
        has_sites=problem.told or bool(problem.sites),
        given_site_names=problem.sites,
        counts=run.sample_counts.counts,
        live=live,
    )
