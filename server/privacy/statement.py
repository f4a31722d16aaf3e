"""The run's privacy statement, which its checkpoint keeps for the report."""

from ...common.privacy.disclosure import Disclosure
from ...common.privacy.mechanisms import RECORD, mechanisms_of
from ...common.privacy.statement import Statement, statement
from ..run import Run


def statement_of(run: Run) -> Statement:
    experiment, mechanisms = run.experiment, mechanisms_of([run.budget, run.parts.codec])
    may, is_seeded = Disclosure.under(experiment.privacy), experiment.privacy.dp_seeded
    records = max(run.sample_counts.samples) if RECORD in mechanisms else 0
    return statement(experiment, may, mechanisms, run.budget.spending(), is_seeded, records)
