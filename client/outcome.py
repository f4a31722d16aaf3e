"""What a site keeps of a run: the final model, and its own scores, which need never leave it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from ..common import comparison
from ..common.errors import FedloomError
from ..common.files import read_small, replace
from ..common.messages import GlobalModel, run_tag
from ..common.pretrained import base
from ..common.pretrained.specs import FineTuningSpec
from ..common.privacy import statement
from ..common.spreadsheets import csv_bytes
from ..common.tables import schema
from ..common.tables.schema import Schema
from ..common.text import format_number
from ..common.updates.weights import encode, weights_of
from .workload import Workload

MODEL, METRICS, RUN = "model.safetensors", "metrics.csv", ".run"
FILES = (MODEL, METRICS, schema.FILE, comparison.FILE, base.FILE, statement.FILE)

Row = dict[str, Any]


class Sent(NamedTuple):
    """A global model, as it came from the server."""

    round: int  # after which it is
    model: GlobalModel
    state: bytes | None = b""  # the client's own, which may have personal tensors


@dataclass(frozen=True)
class Outcome:
    model: nn.Module
    history: list[Row]  # a row for each round that it has scored, and one for the last
    schema: Schema | None = None
    sites: list[Row] = field(default_factory=list)  # its row of sites.csv, if it has compared
    tuning: FineTuningSpec | None = None


def conclude(
    workload: Workload,
    sent: Sent,
    earlier: list[Row],
    sites: list[Row],
    warn: Callable[[str], None],
) -> Outcome:
    """Take on the model and score it. A score is not worth losing the model for."""
    row: Row = {"round": sent.round}
    for name, data in ("holdout", workload.data.holdout), ("test", workload.data.test):
        if data:
            workload.take_on(sent.model, sent.state)
            try:
                scores = workload.score(data, sent.round, lambda done: None)
            except Exception as error:
                warn(f"Cannot score on this client's {name}: {type(error).__name__}: {error}")
            else:
                row |= columns(name, len(data), scores)
    workload.take_on(sent.model, sent.state)
    trainer = workload.trainer
    is_personal = trainer.model.layout.personal or trainer.strategy.overrides("personal")
    if is_personal and not sent.state:
        warn("This client has no personal tensors of this run, so the model is the global one.")
    rows = {each["round"]: each for each in earlier if each["round"] < sent.round}
    return Outcome(
        workload.trainer.model.module.eval(),
        [*rows.values(), row],
        workload.trainer.task.spec.schema,
        sites,
        workload.trainer.task.tuning,
    )


def columns(name: str, samples: int, scores: dict[str, float]) -> Row:
    return {f"{name}_{n}": score for n, score in scores.items()} | {f"{name}_samples": samples}


def describe(row: Row) -> list[str]:
    lines = []
    for name, noun in ("holdout", "holdout"), ("test", "test set"):
        scores = {n.removeprefix(f"{name}_"): v for n, v in row.items() if n.startswith(name)}
        if samples := scores.pop("samples", 0):
            shown = (
                f"{n} {format_number(v)}" if math.isfinite(v) else f"no {n}"
                for n, v in scores.items()
            )
            lines.append(f"On this client's {noun} of {samples:,}: {', '.join(shown)}.")
    return lines or ["This client has no holdout and no test set to score the model on."]


def write(outcome: Outcome | None, out: Path, run: str, privacy: str) -> None:
    """`privacy` is its statement. Another run's results in `out` move to a folder of their own."""
    tag = run_tag(run).encode()
    try:
        is_ours = (out / RUN).exists() and read_small(out / RUN) == tag
        if not is_ours and (old := [n for n in FILES if (out / n).exists()]):
            aside = next(p for n in itertools.count(1) if not (p := out / f"earlier-{n}").exists())
            aside.mkdir()
            for name in old:
                (out / name).rename(aside / name)
        replace(out / RUN, tag)
        replace(out / statement.FILE, privacy.encode(errors="replace"))
        if outcome:
            _write_results(outcome, out)
    except OSError as error:
        raise FedloomError(f"Cannot write the results to {out}: {error.strerror}.") from error


def _write_results(outcome: Outcome, out: Path) -> None:
    names = list(dict.fromkeys(itertools.chain(*outcome.history)))
    rows = ([row.get(name) for name in names] for row in outcome.history)
    replace(out / MODEL, encode(weights_of(outcome.model)))
    replace(out / METRICS, csv_bytes(names, rows))
    if outcome.schema:
        replace(out / schema.FILE, outcome.schema.text.encode())
    if outcome.tuning:
        replace(out / base.FILE, outcome.tuning.encode())
    if outcome.sites:
        replace(out / comparison.FILE, comparison.as_csv(outcome.sites))
