"""What a site tells its user about privacy: before its first update, and in `privacy.txt`."""

from datetime import date

from ..common.messages import Welcome
from ..common.privacy.mechanisms import privacy_of
from ..common.settings import PrivacySettings, PrivacyTerms
from ..common.statement.sections import EpsilonSpent, build_statement, format_statement
from ..common.statement.sent_items import RunFacts, sent_items
from ..common.statement.summary import describe_fit_masks
from ..common.text import pluralize, sanitize
from .handler import RequestHandler


def describe_sent_data(handler: RequestHandler, welcome: Welcome) -> list[str]:
    """Return the lines that tell the user, before any training, what this client will send."""
    experiment = handler.trainer.experiment
    items = sent_items(experiment, _run_facts(handler, welcome))
    masks = describe_fit_masks(experiment)
    return [
        "This client keeps its records. In this run it sends only the following:",
        *(f"  {item.description}" for item in items),
        *([masks] if masks else []),
        *_describe_withheld_scores(handler),
        *_describe_noise_and_ledger(handler),
        *([_describe_records(handler, "This site")] if experiment.is_table else []),
    ]


def site_statement(
    handler: RequestHandler,
    welcome: Welcome,
    terms: PrivacyTerms,
    ending: str,
    server_epsilon: float | None,
) -> str:
    """Return the text that tells a site's user what has left the site, and how it was protected.

    Args:
        handler: The client's request handler, with its data and its ledger.
        welcome: The server's first message, which names the run and the site.
        terms: The privacy that this client has insisted on.
        ending: A sentence that says how the site's part in the run has ended.
        server_epsilon: The largest epsilon of any site, if the server has reported one.
    """
    experiment = handler.trainer.experiment
    settings = experiment.privacy
    ledger = handler.ledger
    num_records = handler.data.shard.num_records

    own_terms = terms.model_dump(exclude_defaults=True, exclude={"dp_ledger"})
    listed_terms = ", ".join(f"{name} {value}" for name, value in own_terms.items())
    name = sanitize(welcome.name, 80) or "The site"
    about_site = [
        _describe_records(handler, name),
        f"The site's own privacy terms: {listed_terms or 'none'}.",
        *_describe_withheld_scores(handler),
        *_describe_noise_and_ledger(handler),
        ending,
    ]

    spending = ledger.spending(settings.dp_delta) if ledger else []
    if server_epsilon is not None:
        subject = "The site that has spent most in this run, according to the server"
        spending.append(EpsilonSpent(subject, server_epsilon, settings.dp_delta))
    is_seeded = settings.dp_seeded and not ledger  # A client with a ledger never seeds its noise.
    statement = build_statement(
        experiment,
        spending,
        is_seeded=is_seeded,
        num_records=num_records,
        facts=_run_facts(handler, welcome),
        about_site=about_site,
    )

    title = f"Privacy statement for the run {sanitize(welcome.run, 64)}, written on {date.today()}"
    return format_statement(title, statement)


def _run_facts(handler: RequestHandler, welcome: Welcome) -> RunFacts:
    """Return what the server has announced about the items that it will ask this site for."""
    return RunFacts(
        schema=handler.trainer.task.spec.schema,
        has_sites=handler.data.is_site,
        has_given_schema=welcome.has_given_schema,
        has_test_set=welcome.has_test_set,
        skips_comparison=welcome.skips_comparison,
    )


def _describe_records(handler: RequestHandler, name: str) -> str:
    """Return a sentence that says how many of the site's records the run uses, and for what."""
    data, unit = handler.data, handler.privacy.unit
    parts = {"for validation": data.validation, "in its holdout": data.holdout}
    if handler.trainer.experiment.is_regression:
        total = pluralize(len(data.part("all")), unit)
        return f"{name} has {total} to train on, as a regression uses all rows."
    text = f"{name} has {pluralize(data.shard.num_records, unit)} to train on."
    others = [f"{len(part):,} {use}" for use, part in parts.items() if part]
    return f"{text} Further samples: {', '.join(others)}." if others else text


def _describe_withheld_scores(handler: RequestHandler) -> list[str]:
    """Return a sentence if the site's holdout is too small for any score on it to be sent."""
    data = handler.data
    if not (handler.trainer.experiment.receives_scores and data.is_too_small(data.holdout)):
        return []
    return ["This site's holdout has fewer than five rows, so no score on it leaves the site."]


def _describe_noise_and_ledger(handler: RequestHandler) -> list[str]:
    experiment = handler.trainer.experiment
    lines = []
    if privacy_of(experiment).adds_noise:
        lines.append(_describe_noise(experiment.privacy))
    if handler.ledger:
        lines.append(handler.ledger.describe())
    return lines


def _describe_noise(settings: PrivacySettings) -> str:
    if settings.dp_epsilon:
        noise = f"noise for epsilon {settings.dp_epsilon:g} at delta {settings.dp_delta:g}"
    else:
        multiplier = settings.dp_noise_multiplier or 0
        noise = f"a noise multiplier of {multiplier:g}, and no limit on epsilon"
    text = (
        f"The server announces {settings.dp} dp: a clipping norm of {settings.dp_clip:g}, {noise}."
    )
    if settings.dp_seeded:
        text += " The noise is seeded, so it protects nothing."
    return text
