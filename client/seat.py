"""A real client in one run, with one shard: its workload, and its state on its own disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..common import comparison, features
from ..common.device import precision_warnings
from ..common.settings import PRIVATE
from ..common.tasks.origin import origin_of
from ..common.updates.weights import weights_of
from ..proto import federation_pb2 as pb
from .bases import keep_frozen, restore_frozen
from .home import Lodging
from .outcome import Row, columns
from .state import StateStore
from .statement import announcement
from .table import Informant
from .trainer import OnStep
from .workload import Answer, Ask, Workload


def seated(
    welcome: pb.Welcome,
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
        welcome: pb.Welcome,
        workload: Workload,
        home: Lodging,
        say: Callable[[str], None],
        cache: Path,
    ) -> None:
        restore_frozen(workload.trainer.model, welcome.frozen_key, cache)
        self._cache, self._held = cache, workload.trainer.model.frozen.sha256
        self.workload, self._say, self._warned = workload, say, False
        self.state: bytes | None = b""  # the last that it knows to have counted
        self.history: list[Row] = []  # its scores on its holdout
        self.sites: list[Row] = []  # its row of sites.csv, once it has compared
        owner = origin_of(workload.trainer.experiment).owner(welcome.shard, workload.key)
        self._store = StateStore(home.root, welcome.run, welcome.shard, owner)
        home.occupy(self._store.folder)
        self._site = home.site(welcome.run, workload.key)
        self._features: frozenset[str] = frozenset()
        trainer = workload.trainer
        self._is_private = trainer.experiment.data.dataset == PRIVATE
        slow = precision_warnings(trainer.experiment.training.precision, trainer.device)
        for line in (
            *workload.data.findings,
            *slow,
            *(announcement(workload) if self._is_private else ()),
        ):
            say(line)

    def ready(self, welcome: pb.Welcome) -> pb.Ready:
        """The answer to each Welcome. A server that is restarted may have been upgraded."""
        self._features = features.shared(welcome.features)
        workload, data, model = self.workload, self.workload.data, self.workload.trainer.model
        origin = origin_of(workload.trainer.experiment)
        salted = hashlib.sha256(f"{welcome.run} {data.digest}".encode()).hexdigest()
        tells_hash = self._is_private and workload.disclosure.by_name and data.digest
        return pb.Ready(
            samples=origin.declared_size(len(data.shard), workload.weight),
            partition_hash=data.partition_hash,
            tensors=model.layout.signature(weights_of(model.module)),
            class_counts=data.class_counts if workload.disclosure.by_name else (),
            frozen_sha256=model.frozen.sha256,
            site=self._site,
            numbering=data.numbering if workload.disclosure.by_name else {},
            data_hash=salted if tells_hash else "",
        )

    def recall(self, exchange: str) -> None:
        self.state = self._store.recall(pb.Request(last_counted=exchange))

    def answer(self, request: pb.Request, payload: bytes, on_step: OnStep) -> Answer:
        state = self.state = self._store.recall(request)
        answer = self.workload.answer(Ask(request, payload, state, self._features, on_step))
        if payload and not answer.reply.HasField("failure"):
            model = self.workload.trainer.model
            if self._held != model.frozen.sha256:  # They have come with this request.
                self._held = model.frozen.sha256
                keep_frozen(model, self._cache)
        if answer.reply.HasField("train"):
            try:
                self._store.keep(request, answer.state)
            except OSError as error:
                self._warn(error)
        elif answer.comparison:
            self.sites = [row := comparison.row_of("this site", answer.comparison)]
            for line in comparison.in_full(row):
                self._say(line)
            with suppress(OSError):
                self._store.keep_file(comparison.FILE, comparison.as_csv(self.sites))
        elif samples := answer.reply.evaluate.samples:
            scores = dict(sorted(answer.reply.evaluate.scores.items()))
            self.history += [
                {"round": request.evaluate.round} | columns("holdout", samples, scores)
            ]
        return answer

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            self._say(
                f"Warning: cannot write to {self._store.folder}: {error.strerror}. This client "
                "keeps its state in memory, and a restart would lose it. Check --state-dir."
            )
