"""What a site says of its own privacy: before its first update, and in its folder at the end."""

from datetime import date

from ..common.messages import Welcome
from ..common.privacy import statement
from ..common.privacy.mechanisms import RECORD, Mechanism, mechanisms_of
from ..common.settings import PrivacySettings, PrivacyTerms
from ..common.text import pluralize, sanitize
from .workload import Workload


def announcement(workload: Workload) -> list[str]:
    experiment = workload.trainer.experiment
    items = statement.leaving(experiment, workload.disclosure, _mechanisms(workload))
    lines = ["No record leaves this client in this run. This does:"]
    return [*lines, *(f"  {item.words}" for item in items), *_arrangements(workload)]


def own_statement(
    workload: Workload, welcome: Welcome, terms: PrivacyTerms, ending: str, told: float | None
) -> str:
    """`ending` says how its part has ended. `told` is the server's epsilon, if it has named one."""
    experiment, ledger, found = workload.trainer.experiment, workload.ledger, _mechanisms(workload)
    privacy, records = experiment.privacy, len(workload.data.shard)
    spending = ledger.spending(privacy.dp_delta) if ledger else []
    if told is not None:
        who = "The site that has spent most in this run, by the server's account"
        spending.append(statement.Spent(who, told, privacy.dp_delta))
    own_terms = terms.model_dump(exclude_defaults=True, exclude={"dp_ledger"})
    about = [
        f"{sanitize(welcome.name, 80) or 'It'} has {pluralize(records, 'record')} to train on.",
        f"Its own terms: {', '.join(f'{n} {v}' for n, v in own_terms.items()) or 'none'}.",
        *_arrangements(workload),
        ending,
    ]
    is_seeded, at_stake = privacy.dp_seeded and not ledger, records * (RECORD in found)
    rest = statement.statement(
        experiment, workload.disclosure, found, spending, is_seeded, at_stake
    )
    title = f"Privacy statement for the run {sanitize(welcome.run, 64)}, written on {date.today()}"
    return statement.as_text(title, [("This site", about), *rest])


def _arrangements(workload: Workload) -> list[str]:
    privacy, ledger = workload.trainer.experiment.privacy, workload.ledger
    return [_noise(privacy)] * (privacy.dp != "none") + ([ledger.describe()] if ledger else [])


def _noise(privacy: PrivacySettings) -> str:
    amount = f"a noise multiplier of {privacy.dp_noise_multiplier or 0:g}, and no limit on epsilon"
    if privacy.dp_epsilon:
        amount = f"noise for epsilon {privacy.dp_epsilon:g} at delta {privacy.dp_delta:g}"
    seeded = " It is seeded, which protects nothing." * privacy.dp_seeded
    return f"The server announces {privacy.dp} dp: a clip of {privacy.dp_clip:g}, {amount}.{seeded}"


def _mechanisms(workload: Workload) -> list[Mechanism]:
    parts = workload.disclosure, workload.trainer, *workload.transforms, workload.codec
    return mechanisms_of(parts)
