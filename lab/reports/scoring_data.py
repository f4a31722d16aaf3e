"""Find out which data each run was scored on, so that only comparable scores are compared.

A score on the sites' holdouts says nothing about a score on a test file, and neither do scores on
two different test sets. A report gives each such data its own table and its own panel in a plot.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ...common.job import Row
from ...common.metric_info import SOURCE_NAMES
from ...common.settings import CUSTOM, DATASET_NAMES, PRIVATE
from ...common.settings.data import IMAGE_SETTINGS
from ...common.tables.cell_syntax import normalize_key
from ...server.evaluation.scores import SCORE_SOURCES, source_of
from ...server.monitoring.view import RunView
from ...server.storage.resume import FINGERPRINT, TEST_SET
from .labels import format_setting
from .runs import RunGroups, completed

TARGET_SETTINGS = ("target", "positive", "time")
# The stored hash of a test set depends on these, and on a table's schema.
ENCODING_SETTINGS = (*IMAGE_SETTINGS, "pretrained", "max_tokens")


@dataclass(frozen=True)
class ScoringData:
    """The data that a group of runs was scored on."""

    source: str  # One of SCORE_SOURCES, or "train" if the model was never scored.
    settings: dict[str, Any]  # The settings that choose the records, and what is predicted.
    encoding: tuple[Any, ...]  # How the test set was read.
    hashes: frozenset[str]  # The stored hashes of the runs' test sets.

    @classmethod
    def of(cls, runs: Sequence[RunView]) -> Self:
        """Describe the data that runs were scored on, given that they differ only in their seed."""
        run = runs[0]
        values = run.experiment.to_dict()
        columns = [run.score_column(metric) for metric in (run.main_metric, *run.metrics)]
        source = next((source_of(column) for column in columns if run.series(column)), "train")
        names = ["dataset"]
        if source == "test" and values.get("test_data"):
            names = ["test_data"]
        elif source != "test" and source in SCORE_SOURCES:
            names += ["holdout", source, "group"]
            if values["dataset"] == PRIVATE:
                names.append("clients")
        settings = {name: values[name] for name in (*names, *TARGET_SETTINGS) if name in values}
        for name, normalize in ("dataset", os.path.normpath), ("target", normalize_key):
            if name in settings:
                settings[name] = normalize(settings[name])
        schema = run.schema.fingerprint if run.schema else ""
        hashes = (each.results.get(FINGERPRINT, {}).get(TEST_SET) for each in runs)
        has_own_test_set = source == "test" and settings.get("dataset") not in DATASET_NAMES
        return cls(
            source=source,
            settings=settings,
            encoding=(schema, *(values.get(name) for name in ENCODING_SETTINGS)),
            hashes=frozenset(filter(None, hashes) if has_own_test_set else ()),
        )

    def matches(self, other: Self) -> bool:
        """Return whether scores on this data and on `other` can be compared."""
        if self.hashes and other.hashes and self.encoding == other.encoding:
            return bool(self.hashes & other.hashes)  # A file may have been moved or edited.
        return (self.source, self.settings) == (other.source, other.settings)

    def describe(self, others: Sequence[Self]) -> str:
        """Name the data, with the settings that tell it from `others` of the same source."""
        text = SOURCE_NAMES[self.source]
        if file := self.settings.get("test_data"):
            text += f" in {file}"
        elif self.settings["dataset"] not in (CUSTOM, PRIVATE):
            text += f" of {self.settings['dataset']}"
        peers = [other.settings for other in others if other.source == self.source]
        details = [
            format_setting(name, value)
            for name, value in self.settings.items()
            if name not in ("dataset", "test_data") and any(p.get(name) != value for p in peers)
        ]
        return f"{text} ({', '.join(details)})" if details else text


def group_by_scoring_data(groups: RunGroups) -> dict[str, RunGroups]:
    """Divide labeled runs by the data that they were scored on, under a phrase that names it.

    A group in which no run has finished has no scores, and is listed with the first data.
    """
    found: list[ScoringData] = []
    index_of: dict[str, int] = {}  # For each label, the index of its data in `found`.
    finished = {label: completed(runs) for label, runs in groups.items() if completed(runs)}
    for label, runs in finished.items() or list(groups.items())[:1]:
        data = ScoringData.of(runs)
        index_of[label] = next((i for i, old in enumerate(found) if old.matches(data)), len(found))
        if index_of[label] == len(found):
            found.append(data)

    names = [data.describe(found) for data in found]
    by_data: dict[str, RunGroups] = {}
    for index, name in enumerate(names):
        if names.count(name) > 1:
            name = f"{name}, version {names[: index + 1].count(name)}"
        by_data[name] = {k: runs for k, runs in groups.items() if index_of.get(k, 0) == index}
    return by_data


def shared_column(runs: Sequence[RunView], metric: str) -> str:
    """Return the one column of metrics.csv by which runs are compared in a metric."""
    columns = {run.score_column(metric) for run in completed(runs) if run.score_series(metric)}
    return min(columns, key=lambda c: SCORE_SOURCES.index(source_of(c)), default=f"test_{metric}")


def make_comparable(runs: Sequence[RunView]) -> Sequence[RunView]:
    """Return the runs, scored on holdouts where possible if any has personalized models.

    Personalized models are scored only on the clients' own holdouts. The other runs that have
    holdout scores lose their test scores here, so that they can be compared with those models.
    """
    if len(runs) == 1 or not any(run.is_personal for run in runs):
        return runs

    def without_test_scores(row: Row) -> Row:
        return {column: value for column, value in row.items() if not column.startswith("test_")}

    return [
        replace(run, rows=tuple(map(without_test_scores, run.rows)))
        if run.series("holdout_clients") or run.series(f"holdout_{run.main_metric}")
        else run
        for run in runs
    ]
