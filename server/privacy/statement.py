"""The run's privacy statement, which its checkpoint keeps for the report."""

from ...common.privacy.disclosure import Disclosure
from ...common.privacy.mechanisms import RECORD, mechanisms_of
from ...common.privacy.statement import Statement, statement
from ..run import Run
from .budget import PrivacyBudget
from .records import RecordBudget


def statement_of(run: Run) -> Statement:
    experiment, mechanisms = (
        run.experiment,
        mechanisms_of([run.budget, run.context.components.codec]),
    )
    may, is_seeded = Disclosure.under(experiment.privacy), experiment.privacy.dp_seeded
    spending = run.budget.spending() if isinstance(run.budget, PrivacyBudget | RecordBudget) else []
    records = max(run.sample_counts.samples) if RECORD in mechanisms else 0
    return statement(experiment, may, mechanisms, spending, is_seeded, records)
