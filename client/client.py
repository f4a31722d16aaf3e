"""A real client in one run: its request handler, together with what it keeps between requests.

`handler.py` computes the answers, exactly as in a simulation. This module adds what only a real
client does. It stores its state on its own disk, caches frozen tensors, and records its own scores.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..common import comparison
from ..common.data.shard import OnStep
from ..common.device import precision_warnings
from ..common.messages import (
    Comparison,
    Failure,
    Ready,
    Request,
    TrainResponse,
    Welcome,
)
from ..common.privacy.mechanisms import hides_site_classes
from ..common.privacy.small_counts import shareable_counts
from ..common.settings import PRIVATE
from ..common.updates.weights import views_of
from .handler import HandlerOutput, RequestHandler
from .model import cache_frozen, load_cached_frozen
from .privacy.budget_forecast import budget_warning
from .privacy_statement import describe_sent_data
from .results import describe_scores, score_columns
from .score_log import ScoreLog
from .state import RunStateDir, StateStore


def find_state(welcome: Welcome, handler: RequestHandler, state_dir: RunStateDir) -> int:
    """Point `state_dir` at the folder where this client saved its state before a restart.

    Returns the number under which the state is saved. That number identifies the client's data.
    Raises PreflightError if the client has already trained in this run with other data or code.
    """
    fingerprint = handler.data.fingerprint
    if handler.trainer.task.has_private_data:
        return state_dir.join(welcome, fingerprint, handler.key)
    state_dir.join(welcome, fingerprint, welcome.shard)
    return handler.key


class Client:
    """A real client that holds one shard in one run, and answers the server's requests.

    Args:
        welcome: The server's message that gave this client its shard.
        handler: Computes the answers.
        state_dir: The folder for the client's state. The shard's subfolder is locked at once.
        cache_dir: The folder in which frozen tensors are cached for later runs.
        log: Prints a line for the client's user.

    Attributes:
        state: The last encoded state that the server is known to have accepted, or None if lost.
        scores: The client's holdout scores and its row of sites.csv.
    """

    def __init__(
        self,
        welcome: Welcome,
        handler: RequestHandler,
        state_dir: RunStateDir,
        cache_dir: Path,
        log: Callable[[str], None],
    ) -> None:
        self.handler = handler
        self._welcome = welcome
        self.state: bytes | None = b""
        data_key = find_state(welcome, handler, state_dir)
        self.scores = ScoreLog(state_dir, welcome.run, data_key)
        self._memberships = state_dir.memberships
        self._log = log
        self._has_warned_about_disk = False
        trainer = handler.trainer
        self._has_private_data = trainer.experiment.data.dataset == PRIVATE

        self._cache_dir = cache_dir
        load_cached_frozen(trainer.model, welcome.frozen_key, cache_dir)
        self._frozen_sha256 = trainer.model.frozen.sha256

        state_key = data_key if self._has_private_data else welcome.shard
        self._store = StateStore(state_dir.root, welcome.run, welcome.shard, state_key)
        state_dir.lock_shard(self._store.folder)
        self._site_id = state_dir.site_id(welcome.run, data_key)

    def log_notes(self) -> None:
        """Tell the user about the client's data and device, and what will leave the site.

        What will be sent is printed only if the client has private data.
        """
        trainer = self.handler.trainer
        lines = [*self.handler.data.notes]
        lines += precision_warnings(trainer.experiment.training.precision, trainer.device)
        if self._has_private_data:
            lines += describe_sent_data(self.handler, self._welcome)
        for line in lines:
            self._log(line)

    def check_budget(self, welcome: Welcome, warn: Callable[[str], None]) -> None:
        """Warn if the privacy budget will not last, or raise if it covers no round of a new run."""
        ledger = self.handler.ledger
        if ledger and (
            text := budget_warning(ledger, welcome, self.handler.data.shard.num_records)
        ):
            warn(text)

    def ready(self, welcome: Welcome) -> Ready:
        """Return the message that describes this client's data and model to the server."""
        data = self.handler.data
        model = self.handler.trainer.model
        may_describe_data = self.handler.privacy.sends_metrics
        data_hash = ""
        if self._has_private_data and may_describe_data and data.digest:
            data_hash = hashlib.sha256(f"{welcome.run} {data.digest}".encode()).hexdigest()
        class_counts = shareable_counts(data.class_counts, data.training_class_counts)
        if hides_site_classes(self.handler.trainer.experiment):
            class_counts = []
        return Ready(
            samples=self.handler.samples if self._has_private_data else data.shard.num_records,
            tokens=self.handler.tokens,
            partition_hash=data.partition_hash,
            tensors=model.layout.signature(views_of(model.module)),
            frozen_sha256=model.frozen.sha256,
            site=self._site_id,
            class_counts=class_counts if may_describe_data else [],
            numbering=dict(data.numbering) if may_describe_data else {},
            data_hash=data_hash,
        )

    def answer(self, request: Request, on_step: OnStep) -> HandlerOutput:
        """Answer one request, and store any new state before the reply can be sent."""
        self.load_state(request.last_counted)
        output = self.handler.answer(request, self.state, on_step)
        result = output.reply.result
        if request.model and not isinstance(result, Failure):
            self._cache_new_frozen_tensors()

        if isinstance(result, TrainResponse):
            self._memberships.note_training()
            self._save_state(request, output.state)
            self._score_initial_model(request, on_step)
        elif output.comparison:
            self._record_comparison(request.round, output.comparison)
        elif (own := output.evaluation) and own.samples:
            scores = score_columns("holdout", own.samples, own.scores)
            self.scores.add_holdout(request.round, {"round": request.round} | scores)
        return output

    def load_state(self, last_counted: str) -> None:
        """Load the client's state from the last round in which the server accepted its update."""
        self.state = self._store.load(Request(last_counted=last_counted))

    def _save_state(self, request: Request, state: bytes) -> None:
        """Save the client's state. If the disk fails, warn once and keep the state in memory."""
        try:
            self._store.save(request, state)
        except OSError as error:
            if not self._has_warned_about_disk:
                self._has_warned_about_disk = True
                self._log(
                    f"Warning: cannot write to {self._store.folder}: {error.strerror}. This client "
                    "keeps its state in memory, and a restart would lose it. Check --state-dir."
                )

    def _score_initial_model(self, request: Request, on_step: OnStep) -> None:
        """Score the global model on the client's held-out data before any training.

        The score goes only into the client's own log. Normally the server asks for this score. The
        client computes it unasked in round 1 if the task wants it and privacy forbids sending
        metrics.
        """
        handler = self.handler
        holdout = handler.data.holdout
        is_wanted = handler.trainer.task.scores_initial_model and not handler.privacy.sends_metrics
        if is_wanted and holdout and request.model and request.round == 1:
            handler.load_for_scoring(request.model, b"")
            scores = handler.score(holdout, 0, lambda done: on_step(0))
            row = {"round": 0} | score_columns("holdout", len(holdout), scores)
            self.scores.add_holdout(0, row)
            self._log(f"Before tuning: {describe_scores(row)[0]}")

    def _cache_new_frozen_tensors(self) -> None:
        """Cache the model's frozen tensors if the last request has brought new ones."""
        model = self.handler.trainer.model
        if model.frozen.sha256 != self._frozen_sha256:
            self._frozen_sha256 = model.frozen.sha256
            cache_frozen(model, self._cache_dir)

    def _record_comparison(self, round_number: int, scores: Comparison) -> None:
        """Print and store the scores of the global model and of one trained only on local data."""
        row = comparison.row_of("this site", scores)
        self.scores.add_comparison(round_number, row)
        for line in comparison.describe_for_site(row):
            self._log(line)
        with suppress(OSError):
            self._store.save_file(comparison.FILE, comparison.as_csv([row]))
