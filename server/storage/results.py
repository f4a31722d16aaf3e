"""The files that people use, all derived from the checkpoint.

One that cannot be written, as when Excel has it open, is written at the next chance, or when the
run is started again.
"""

from collections.abc import Callable
from functools import partial

import tomli_w

from ...common import comparison
from ...common.files import replace, when_unlocked
from ...common.tables import schema
from ...common.updates.weights import Weights, encode
from ..evaluation.scores import best_row
from ..state import Row
from .checkpoint import MODEL, Checkpoint
from .model_file import ModelFile
from .run_folder import DISK_FULL, RunFolder
from .tables import MetricsTable, partition_csv

RESULTS = ("config.toml", "metrics.csv", "partition.csv", MODEL)


class Results:
    def __init__(self, folder: RunFolder, checkpoint: Checkpoint, keep_every: int | None) -> None:
        self._folder, self._keep_every = folder, keep_every
        self._table = MetricsTable(folder.path / "metrics.csv")
        self._counts: dict[str, list[int]] = {}
        self._sites: list[Row] = []
        self._schema: str | None = None
        self._models: dict[str, ModelFile] = {}
        self._best: Row = best_row(checkpoint.metrics)
        self._unwritten: dict[str, Callable[[], None]] = {}
        self._queue("config.toml", tomli_w.dumps(checkpoint.settings).encode())

    def publish(self, checkpoint: Checkpoint) -> list[str]:
        """Write those that change with each round. Returns the files that lag behind."""
        self._unwritten["metrics.csv"] = partial(self._table.write, checkpoint.metrics)
        if checkpoint.counts != self._counts:  # With private data they change as clients join.
            self._counts = checkpoint.counts
            self._queue("partition.csv", partition_csv(checkpoint.counts))
        if checkpoint.sites != self._sites:
            self._sites = checkpoint.sites
            self._queue(comparison.FILE, comparison.as_csv(self._sites))
        if "compared" in checkpoint.notes and not self._sites:  # It is of an earlier round.
            stale = self._folder.path / comparison.FILE
            self._unwritten[comparison.FILE] = partial(stale.unlink, missing_ok=True)
        if (text := checkpoint.notes.get("schema")) != self._schema:
            self._schema = text
            self._queue(schema.FILE, str(text).encode())
        number, weights = checkpoint.state.round, checkpoint.state.weights
        frozen, kept = checkpoint.frozen.names, weights
        self._queue_model(MODEL, weights, frozen)
        if "pretrained" in checkpoint.settings:  # The base is there twice already.
            frozen, kept = frozenset(), {n: t for n, t in weights.items() if n not in frozen}
        self._best = best_row([self._best, checkpoint.metrics[-1]])
        if self._best.get("round") == number:
            self._queue_model("models/best.safetensors", kept, frozen)
        if self._keep_every and number % self._keep_every == 0:
            self._queue(f"models/round-{number:04}.safetensors", encode(kept))
        return self.catch_up()

    def catch_up(self, patience: float = 0) -> list[str]:
        """Try again those that lag behind, and return those that still do.

        Between rounds there is no `patience` for a lock: a spreadsheet may hold one for hours.
        """
        for name in list(self._unwritten):
            self._folder.check()
            try:
                (self._folder.path / name).parent.mkdir(exist_ok=True)
                when_unlocked(self._unwritten[name], patience)
                del self._unwritten[name]
            except OSError as error:
                if error.errno in DISK_FULL:
                    raise self._folder.cannot_write(name, error) from error
        return sorted(self._unwritten)

    def _queue_model(self, name: str, weights: Weights, frozen: frozenset[str]) -> None:
        file = self._models.setdefault(name, ModelFile(self._folder.path / name, frozen))
        self._unwritten[name] = partial(file.write, weights)

    def _queue(self, name: str, content: bytes) -> None:
        self._unwritten[name] = partial(replace, self._folder.path / name, content, patience=0)
