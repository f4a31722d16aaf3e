"""What a site says of its own privacy: before its first update, and in its folder at the end."""

from ..common.privacy import statement
from ..common.privacy.mechanisms import Mechanism, mechanisms_of
from .workload import Workload


def announcement(workload: Workload) -> list[str]:
    items = statement.leaving(workload.trainer.experiment, workload.disclosure, _of(workload))
    return [
        "No record leaves this client in this run. This does:",
        *(f"  {i.words}" for i in items),
    ]


def own_statement(workload: Workload, run: str, told: float | None) -> str:
    """`told` is the server's epsilon, if it has named one."""
    experiment, ledger = workload.trainer.experiment, workload.ledger
    privacy = experiment.privacy
    spending = ledger.spending(privacy.dp_delta) if ledger else []
    if told is not None:
        who = "Any site in this run, by the server's account"
        spending.append(statement.spent(who, told, privacy.dp_delta))
    is_seeded = privacy.dp_seeded and not ledger
    sections = statement.statement(
        experiment, workload.disclosure, _of(workload), spending, is_seeded
    )
    return statement.as_text(f"Privacy statement of this site, for the run {run}", sections)


def _of(workload: Workload) -> list[Mechanism]:
    return mechanisms_of(
        [workload.disclosure, workload.trainer, *workload.transforms, workload.codec]
    )
