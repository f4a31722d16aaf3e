"""The privacy statement: what is protected, what has left the sites, and on whose word.

It names no mode. It is put together from the mechanisms of the parts that ran, and from the same
`Disclosure` by which a client decides what to send.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..settings import PRIVATE, Experiment
from .disclosure import Disclosure
from .mechanisms import Mechanism

FILE = "privacy.txt"

Statement = list[tuple[str, list[str]]]  # headings, each with its lines


WEAK, VOID = 10, 50  # epsilons
MEANING = (
    "What is protected makes no result more than e^epsilon times as likely, but for a slack in "
    "probability of delta. An epsilon around 1 is strong, and around 10 weak."
)


class Spent(NamedTuple):
    who: str
    epsilon: float
    delta: float

    def __str__(self) -> str:
        bound = math.ceil(self.epsilon * 1000) / 1000
        return f"{self.who}: epsilon at most {bound:,.3f}, at delta {self.delta:g}."


class Item(NamedTuple):
    """Something that leaves a site."""

    words: str
    fields: str  # of the ClientMessage that carry it; the tests hold a site's traffic to these


def leaving(experiment: Experiment, may: Disclosure, mechanisms: Sequence[Mechanism]) -> list[Item]:
    is_private = experiment.data.dataset == PRIVATE
    is_masked = experiment.privacy.secure_aggregation
    changed = ", and ".join(each.update for each in mechanisms if each.update) or "as it is"
    table: list[tuple[object, str, str]] = [
        (
            True,
            f"In each of its rounds, its change to the model, {changed}.",
            "chunk reply.exchange reply.size reply.train.keeps_nothing reply.train.lost_state",
        ),
        (
            may.size or not is_private,
            "Its number of records, and how far its work has come.",
            "ready.samples reply.train.samples progress.done",
        ),
        (
            may.by_name and is_private,
            "Its classes with their counts, and a hash of its data that is salted for this run.",
            "ready.class_counts ready.numbering ready.data_hash",
        ),
        (
            may.by_name,
            "Its training loss, and any other figure of its training.",
            "reply.train.loss reply.train.metrics",
        ),
        (may.in_sums and not may.by_name, "Its training loss, under masks.", "chunk"),
        (
            may.by_name and experiment.data.holdout,
            "The size of its holdout and its scores there, also those of training alone if asked.",
            "reply.evaluate reply.comparison",
        ),
        (
            may.in_sums and is_private and experiment.is_table,
            "Unless the server has a schema: the names of its columns and common categories, and "
            f"each numeric column's count and sums{', under masks' * is_masked}.",
            "reply.outline reply.vector",
        ),
        (
            is_masked,
            "Random keys, and shares of the secrets behind its masks.",
            "reply.keys reply.shares reply.revealed",
        ),
        (
            True,
            "Its name, process id and fedloom version, the shapes and checksums of the model and "
            "of any data or schema that it got from the server, and random names for reconnecting.",
            "hello shard_request ready.site ready.tensors ready.frozen_sha256 ready.partition_hash",
        ),
        (
            True,
            "If its training fails: that it has, and the kind of fault.",
            "ready.failure reply.failure",
        ),
    ]
    return [Item(words, fields) for applies, words, fields in table if applies]


def statement(
    experiment: Experiment,
    may: Disclosure,
    mechanisms: Sequence[Mechanism],
    spending: Sequence[Spent],
    is_seeded: bool,
    records: int = 0,
) -> Statement:
    """`records` is the size of the largest site, where records are what is protected."""
    has_epsilon = any(each.has_epsilon for each in mechanisms)
    largest, delta = (
        max((each.epsilon for each in spending), default=0),
        experiment.privacy.dp_delta,
    )
    standing = [each for each in mechanisms if not (is_seeded and each.has_epsilon)]
    protected: list[tuple[object, str]] = [
        (not mechanisms, "Nothing, but that no record is sent."),
        (is_seeded, "The noise is seeded, so it can be taken off again, and protects nothing."),
        *((True, each.protects) for each in standing),
        (
            largest > WEAK and not is_seeded,
            f"Warning: an epsilon of {largest:,.0f} is "
            f"{'too large to promise anything' if largest > VOID else 'weak'}.",
        ),
        (
            delta * records >= 1,
            f"Warning: a delta of {delta:g} would allow one of {records:,} records to be given "
            "away whole. It should be well below 1 / records.",
        ),
    ]
    trusted: list[tuple[object, str]] = [
        (not any(each.update for each in standing), "The server, which sees each update."),
        (is_seeded or not has_epsilon, "Whoever gets the model, every site included."),
        *((True, line) for each in mechanisms for line in each.trusts),
        (True, "Each site's own machine, and the code that it runs."),
    ]
    gaps: list[tuple[object, str]] = [
        (not has_epsilon, "The model may give away what is in the data. No epsilon bounds that."),
        *((True, line) for each in mechanisms for line in each.gaps),
        (
            experiment.data.dataset != PRIVATE,
            "The server has split the data, and so has all of it.",
        ),
        (has_epsilon and experiment.is_table, "The schema, and the rows that it was made from."),
        (has_epsilon, "The server's test set, and the scores and models that a site keeps."),
        (has_epsilon, "Other runs on the same data. Each adds to epsilon."),
        (has_epsilon, "How long a site takes, and whether it fails."),
        (has_epsilon, "Attacks on the rounding of floating-point noise."),
        (True, "A dishonest site can spoil the model."),
    ]
    sections = [
        ("What is protected", [line for applies, line in protected if applies]),
        ("Epsilon and delta", [MEANING, *map(str, spending)] if has_epsilon else []),
        ("What leaves a site", [item.words for item in leaving(experiment, may, mechanisms)]),
        ("Who is trusted", [line for applies, line in trusted if applies]),
        ("What is not covered", [line for applies, line in gaps if applies]),
    ]
    return [(heading, lines) for heading, lines in sections if lines]


def as_text(title: str, sections: Statement) -> str:
    blocks = ("\n".join([name, *(f"- {line}" for line in lines)]) for name, lines in sections)
    return "\n\n".join([title, *blocks]) + "\n"
