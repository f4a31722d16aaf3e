"""A real client in one run, with one shard: its workload, and its state on its own disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..common import comparison
from ..common.data.shard import OnStep
from ..common.device import precision_warnings
from ..common.messages import EvaluateResponse, Failure, Ready, Request, TrainResponse, Welcome
from ..common.settings import PRIVATE
from ..common.updates.weights import weights_of
from .home import Lodging
from .model import cache_frozen, load_cached_frozen
from .outcome import Row, columns
from .state import StateStore
from .statement import announcement
from .table import Informant
from .workload import Answer, Workload


def seated(
    welcome: Welcome,
    loaded: Workload | Informant,
    home: Lodging,
    say: Callable[[str], None],
    cache: Path,
) -> "Seat | Informant":
    if isinstance(loaded, Workload):
        return Seat(welcome, loaded, home, say, cache)
    say(loaded.finding)
    return replace(loaded, say=say)


class Seat:
    def __init__(
        self,
        welcome: Welcome,
        workload: Workload,
        home: Lodging,
        say: Callable[[str], None],
        cache: Path,
    ) -> None:
        load_cached_frozen(workload.trainer.model, welcome.frozen_key, cache)
        self._cache, self._held = cache, workload.trainer.model.frozen.sha256
        self.workload, self._say, self._warned = workload, say, False
        self.state: bytes | None = b""  # the last that it knows to have counted
        self.history: list[Row] = []  # its scores on its holdout
        self.sites: list[Row] = []  # its row of sites.csv, once it has compared
        owner = workload.key if workload.trainer.task.has_private_data else welcome.shard
        self._store = StateStore(home.root, welcome.run, welcome.shard, owner)
        home.occupy(self._store.folder)
        self._site = home.site(welcome.run, workload.key)
        trainer = workload.trainer
        self._is_private = trainer.experiment.data.dataset == PRIVATE
        slow = precision_warnings(trainer.experiment.training.precision, trainer.device)
        for line in (
            *workload.data.notes,
            *slow,
            *(announcement(workload) if self._is_private else ()),
        ):
            say(line)

    def ready(self, welcome: Welcome) -> Ready:
        """The answer to each Welcome."""
        workload, data, model = self.workload, self.workload.data, self.workload.trainer.model
        salted = hashlib.sha256(f"{welcome.run} {data.digest}".encode()).hexdigest()
        tells_hash = self._is_private and workload.disclosure.by_name and data.digest
        return Ready(
            samples=workload.weight if self._is_private else len(data.shard),
            partition_hash=data.partition_hash,
            tensors=model.layout.signature(weights_of(model.module)),
            class_counts=list(data.class_counts) if workload.disclosure.by_name else [],
            frozen_sha256=model.frozen.sha256,
            site=self._site,
            numbering=dict(data.numbering) if workload.disclosure.by_name else {},
            data_hash=salted if tells_hash else "",
        )

    def recall(self, exchange: str) -> None:
        self.state = self._store.recall(Request(last_counted=exchange))

    def answer(self, request: Request, on_step: OnStep) -> Answer:
        state = self.state = self._store.recall(request)
        answer = self.workload.answer(request, state, on_step)
        result = answer.reply.result
        if request.model and not isinstance(result, Failure):
            model = self.workload.trainer.model
            if self._held != model.frozen.sha256:  # They have come with this request.
                self._held = model.frozen.sha256
                cache_frozen(model, self._cache)
        if isinstance(result, TrainResponse):
            try:
                self._store.keep(request, answer.state)
            except OSError as error:
                self._warn(error)
        elif answer.comparison:
            self.sites = [row := comparison.row_of("this site", answer.comparison)]
            for line in comparison.describe_for_site(row):
                self._say(line)
            with suppress(OSError):
                self._store.keep_file(comparison.FILE, comparison.as_csv(self.sites))
        elif isinstance(result, EvaluateResponse) and result.samples:
            self.history += [
                {"round": request.round} | columns("holdout", result.samples, result.scores)
            ]
        return answer

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            self._say(
                f"Warning: cannot write to {self._store.folder}: {error.strerror}. This client "
                "keeps its state in memory, and a restart would lose it. Check --state-dir."
            )
