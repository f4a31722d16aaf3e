"""Load a trained model from a server's run folder, or from the result folder of a site.

    saved = load(folder).select(round="best")
    task, model = saved.build(machine)

`load` reads only the files that fedloom wrote, so a report can use it without the user's code or
data. `build` recreates the run's Task, which may import the user's files.
"""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from ...client.state import CLIENTS_FOLDER, StateStore
from ...client.state_encoding import ClientState
from ...common.deciding_metric import DecidingMetric, deciding_metric
from ...common.errors import InputError
from ...common.pretrained.specs import PRETRAINED_FILE, FineTuningSpec
from ...common.regression.coefficients import FILE as COEFFICIENTS_FILE
from ...common.regression.design import all_terms
from ...common.settings import CUSTOM, PRIVATE, Experiment, MachineSettings
from ...common.tables.schema import FILE as SCHEMA_FILE
from ...common.tables.schema import Schema
from ...common.tables.schema_agreement import LEFT_OUT_REASONS
from ...common.tasks.code_fingerprint import code_file_parts
from ...common.tasks.registry import restore_task
from ...common.tasks.spec import TaskSpec
from ...common.tasks.task import Task
from ...common.threshold import THRESHOLD, latest_threshold
from ...common.updates.layout import TREE_NODES, UpdateLayout, first_difference
from ...common.updates.weights import FrozenTensors, Weights, decode, load_weights, views_of
from ...server.evaluation.scores import best_row
from ...server.storage.checkpoint import MODEL, Checkpoint, load_checkpoint
from ...server.storage.resume import changed_part

MAX_ROUND_DIGITS = 19


@dataclass(frozen=True)
class SavedModel:
    """A trained model as stored on disk: its weights, and the files needed to rebuild it."""

    folder: Path
    round: int | None  # None if a site's folder does not record it
    weights: Weights
    checkpoint: Checkpoint | None  # None for a site's folder
    # Settings that replace the stored ones, for files that have moved: model, task and test_data.
    overrides: Mapping[str, Any] = field(default_factory=dict)
    threshold: float | None = None  # for a rare class, as `common/threshold.py` describes

    def __str__(self) -> str:
        if self.round is None:
            return "the model"
        is_regression = self.experiment.is_regression if self.checkpoint else self._site_terms
        return f"the model of {'iteration' if is_regression else 'round'} {self.round}"

    @cached_property
    def _site_terms(self) -> set[str]:
        """Return the terms in a site's coefficients.csv, which only a regression has."""
        try:
            with (self.folder / COEFFICIENTS_FILE).open(encoding="utf-8-sig", newline="") as file:
                return {row["term"] for row in csv.DictReader(file)}
        except (OSError, ValueError, KeyError, csv.Error):
            return set()

    def baseline_notes(self) -> list[str]:
        """Say which site's intercept the model has, if it was fitted with one for each site."""
        if self.checkpoint and self.experiment.fit.site_effect:
            return [
                "This model uses the average baseline (intercept) of all sites. In a run with real "
                "sites, the folder that a site saves with `fedloom client --out` uses that site's "
                "own baseline."
            ]
        if self.checkpoint or not self.schema:
            return []
        names = {term.rpartition(": ")[2] for term in self._site_terms}
        names -= {term.name for term in all_terms(self.schema, has_intercept=True)}
        if not any(name.startswith("site=") for name in names):
            return []
        return [f"This model uses the baseline (intercept) of the site that saved {self.folder}."]

    @cached_property
    def schema(self) -> Schema | None:
        """Return the schema of the run's table, or None if the run has none."""
        if self.checkpoint:
            text = self.checkpoint.notes.get("schema")
            return Schema.parse(text) if text else None
        file = self.folder / SCHEMA_FILE
        return Schema.read(file) if file.exists() else None

    @cached_property
    def tuning(self) -> FineTuningSpec | None:
        """Return a fine-tuned model's description from pretrained.json, or None for others."""
        if self.checkpoint:
            is_pretrained = bool(self.checkpoint.settings.get("pretrained"))
        elif self.schema:
            is_pretrained = self.schema.is_text
        else:
            is_pretrained = (self.folder / PRETRAINED_FILE).exists()
        if not is_pretrained:
            return None
        tuning = _read_tuning(self.folder / PRETRAINED_FILE)
        if self.schema and not (
            tuning.base.tokenizer and tuning.classes == tuple(self.schema.classes)
        ):
            raise InputError(
                f"{SCHEMA_FILE} and {PRETRAINED_FILE} in {self.folder} do not go together. Restore "
                "them as one run wrote them."
            )
        if tuning.base.tokenizer and not (self.checkpoint or self.schema or tuning.base.chat):
            raise InputError(
                f"{self.folder} lacks {SCHEMA_FILE}, which names its columns. Restore it."
            )
        return tuning

    @cached_property
    def experiment(self) -> Experiment:
        """Return the settings of the run that trained the model, with the user's overrides."""
        settings = self.checkpoint.settings if self.checkpoint else self._infer_site_settings()
        return Experiment.from_values(settings | dict(self.overrides))

    def select(self, round: str = "last", client: int | None = None) -> "SavedModel":
        """Return the model of another round or of one client, and check that it can be used.

        `round` is "last", "best" or a round's number. With `client`, the result is that client's
        personal model.
        """
        if self.checkpoint:
            selected = self._select_in_run(self.checkpoint, round, client)
        else:
            self._check_site_selection(round, client)
            selected = self
        for name in "model", "task":
            if selected.tuning and name in self.overrides:
                raise InputError(f"{self.folder} has a pretrained model. Leave out --{name}.")
            if selected.schema and name in self.overrides:
                raise InputError(f"{self.folder} was trained on a table. Leave out --{name}.")
        return selected

    def build(self, machine: MachineSettings) -> tuple[Task, nn.Module]:
        """Rebuild the trained model, and the `Task` that prepares its inputs and scores it.

        The model is on the CPU and in evaluation mode.

        This may import the user's model or task file. It needs no training data and no network.
        """
        torch.set_num_threads(machine.threads)
        spec = TaskSpec.from_saved(
            classes=self.checkpoint.classes if self.checkpoint else (),
            notes=self.checkpoint.notes if self.checkpoint else {},
            schema=self.schema,
            tuning=self.tuning,
        )
        spec = replace(spec, threshold=self.threshold)
        task = restore_task(self.experiment, spec, self.folder)
        model = task.initial_model(self.experiment.schedule.seed)
        self.load_into(model)
        self._refuse_changed_code()
        return task, model

    def _refuse_changed_code(self) -> None:
        """Raise InputError if the user's model code has been edited since it was trained.

        The edited file is accepted if the user names it explicitly.
        """
        settings = self.experiment
        if not self.checkpoint or self.overrides.keys() & {"model", "task"}:
            return
        parts = code_file_parts(task_file=settings.files.task, model=settings.model.model)
        if change := changed_part(self.checkpoint, parts):
            flag = "--task" if change.key.startswith("task") else "--model"
            raise InputError(
                f"{change.label} has changed since {self.folder} was trained, and the weights may "
                f"not suit the new code. Put it back, or name the code with {flag} to use it as it "
                "is now."
            )

    def load_into(self, model: nn.Module) -> None:
        """Copy the saved weights into a new model, and put the model in evaluation mode.

        Raises InputError if the model's tensors have other names, types or shapes.
        """
        signature = UpdateLayout().signature
        saved, built = signature(self.weights), signature(views_of(model))
        if self.tuning and (difference := first_difference(built, saved, "that")):
            raise InputError(
                f"The model in {self.folder} does not fit its {PRETRAINED_FILE}: {difference}. "
                "Restore both as one run wrote them, and use the libraries' versions that the run "
                "had."
            )
        if self.schema and (difference := first_difference(built, saved, "the schema's")):
            raise InputError(
                f"The model in {self.folder} does not fit its schema: {difference}. "
                f"Restore {MODEL} and {SCHEMA_FILE} as one run wrote them."
            )
        if difference := first_difference(saved, built, "the run's"):
            model_source = self.experiment.files.task or self.experiment.model.model
            raise InputError(f"{model_source} is not this run's model: {difference}.")

        load_weights(model, self.weights)
        model.eval()
        # A user's own model may hold an infinity on purpose, so only these two kinds are checked.
        must_be_finite = self.tuning or self.schema
        if must_be_finite and not all(each.isfinite().all() for each in model.parameters()):
            raise InputError(
                f"The model in {self.folder} has weights that are not finite. "
                "Choose an earlier --round, or train with a lower --lr."
            )

    def _infer_site_settings(self) -> dict[str, Any]:
        """Infer the settings that rebuild a site's saved model, since its folder has none."""
        schema = self.schema
        if schema and self.tuning:
            return {
                "target": schema.target.name,
                "text": schema.columns[0].name,
                "pretrained": CUSTOM,
            }
        if schema:
            layers = {name.partition(".")[0] for name in self.weights}
            model = "trees" if TREE_NODES in layers else "mlp" if "hidden" in layers else "linear"
            family = {"family": "poisson"} if "count" in layers else {}
            time = {"time": schema.time.name} if schema.time else {}
            named = [name for name, why in schema.left_out if why == LEFT_OUT_REASONS["group"]]
            group = {"group": named[0]} if named else {}
            return {"target": schema.target.name, "model": model} | family | time | group
        if self.tuning and self.tuning.base.chat:
            return {"chat": True, "pretrained": CUSTOM, "max_tokens": self.tuning.max_tokens}
        if self.tuning:
            return {"dataset": PRIVATE, "pretrained": CUSTOM}
        raise InputError(
            f"{self.folder} holds no run, only weights: it has no checkpoint, and no {SCHEMA_FILE} "
            "as a table's model has. Name the server's folder, or load the weights in Python."
        )

    def _select_in_run(
        self, checkpoint: Checkpoint, round: str, client: int | None
    ) -> "SavedModel":
        if checkpoint.settings.get("target") and not self.schema:
            raise InputError(
                f"{self.folder} has no model yet: its sites have not joined. Resume the run."
            )
        metric = deciding_metric(self.experiment, self.schema)
        number, weights = _read_round(self.folder, checkpoint, round, metric)
        if client is not None:
            if number != checkpoint.state.round:
                raise InputError("A client keeps only its last model. Leave out --round.")
            weights = personal_weights(self.folder, checkpoint, client)
        elif patterns := checkpoint.settings.get("personal"):
            raise InputError(
                f"In {self.folder} each client has its own {patterns}, and the global model has "
                "none that is trained. Name a client, as in --client 0."
            )
        threshold = latest_threshold(checkpoint.metrics[: number + 1])
        return replace(self, round=number, weights=weights, threshold=threshold)

    def _check_site_selection(self, round: str, client: int | None) -> None:
        if client is not None:
            raise InputError(
                f"{self.folder} is one site's folder, with its model. Leave out --client."
            )
        if round not in ("last", str(self.round)):
            raise InputError(
                f"--round is {round[:40]}, and a site's folder such as {self.folder} keeps only "
                "the last model. Leave out --round, or name the server's folder."
            )


def load(path: Path, overrides: Mapping[str, Any] | None = None) -> SavedModel:
    """Return the last model in a server's run folder or in a site's result folder.

    Any run that has a checkpoint loads, even if it has no usable global model. Call
    `SavedModel.select` before using the weights.
    """
    overrides = overrides or {}
    if _is_site_folder(path):
        try:
            weights = decode((path / MODEL).read_bytes())
            threshold = _stored_threshold(path / MODEL)
        except (OSError, ValueError) as error:
            raise InputError(f"{path / MODEL} is damaged or cannot be read. Restore it.") from error
        return SavedModel(path, _last_round_of_site(path), weights, None, overrides, threshold)

    folder, *other_runs = find_runs([path])
    if other_runs:
        raise InputError(f"{path} is not one run's folder. Name one, such as {folder}.")
    checkpoint = load_checkpoint(folder)
    if not checkpoint:
        raise InputError(f"{folder} holds no run: there is no checkpoint in it.")
    state = checkpoint.state
    return SavedModel(
        folder, state.round, state.weights, checkpoint, overrides, checkpoint.threshold
    )


def find_runs(paths: Sequence[Path]) -> list[Path]:
    """Return each run folder that is one of `paths` or is directly inside one, without repeats."""
    folders: dict[Path, Path] = {}
    for path in paths:
        files = list(path.glob("checkpoint.*")) or sorted(path.glob("*/checkpoint.*"))
        if not files:
            raise InputError(f"{path} holds no run: there is no checkpoint in it or just below it.")
        folders |= {file.parent.resolve(): file.parent for file in files}
    return list(folders.values())


def personal_weights(folder: Path, checkpoint: Checkpoint, client: int) -> Weights:
    """Return one client's personalized model: the last global weights with its own layers.

    A run folder has its clients' state only if the clients ran on the server's machine.
    """
    num_clients = checkpoint.settings["clients"]
    if not 0 <= client < num_clients:
        raise InputError(
            f"There is no client {client}: they are numbered from 0 to {num_clients - 1}."
        )
    store = StateStore(folder / CLIENTS_FOLDER, checkpoint.run, client, client)
    encoded_state = store.load(checkpoint.state.request(client))
    if encoded_state is None:
        raise InputError(
            f"{folder} does not have client {client}'s state. One that was started by hand keeps "
            "its model for itself, with `fedloom client --out`."
        )
    personal = ClientState.decode(encoded_state).personal
    if not personal:
        raise InputError(
            f"Client {client} has no model of its own: the run has no personal models, or none of "
            "this client's updates has counted."
        )
    return checkpoint.state.weights | personal


def _is_site_folder(path: Path) -> bool:
    """Return whether `path` was written by `fedloom client --out`: a model with no checkpoint."""
    try:
        if not (path / MODEL).is_file() or any(path.glob("checkpoint.*")):
            return False
        return (path / SCHEMA_FILE).exists() or not any(path.glob("*/checkpoint.*"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _stored_threshold(file: Path) -> float | None:
    """Read the decision threshold from a model file's metadata, or return None if it has none.

    The model predicts the rare class when that class's probability is above the threshold. Raises
    ValueError if the stored value is not between 0 and 1.
    """
    with safetensors.safe_open(file, "pt") as model:
        text = (model.metadata() or {}).get(THRESHOLD)
    if text is None:
        return None
    if not 0 < float(text) < 1:
        raise ValueError("its threshold is not a probability")
    return float(text)


def _last_round_of_site(folder: Path) -> int | None:
    """Return the last round in a site's metrics.csv, or None if that file cannot be read."""
    # A spreadsheet may have saved the file in another form, which does not harm the model.
    try:
        with (folder / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
            return max(int(row["round"]) for row in csv.DictReader(file))
    except (OSError, ValueError, KeyError, TypeError, csv.Error):
        return None


def _read_tuning(file: Path) -> FineTuningSpec:
    """Read pretrained.json, which describes how to rebuild a fine-tuned model.

    The result omits where the original pretrained weights came from, so they are not loaded or
    downloaded. The run's folder already has every weight.
    """
    try:
        tuning = FineTuningSpec.decode(file.read_bytes(), str(file))
    except OSError as error:
        raise InputError(
            f"Cannot read {file}: {error.strerror}. Restore it, or copy it from another folder of "
            "this run."
        ) from error
    # The run's folder has every weight, so the originals are neither read nor downloaded.
    base = tuning.base.model_copy(update={"source": None})
    return tuning.model_copy(update={"base": base})


def _read_round(
    folder: Path, checkpoint: Checkpoint, choice: str, metric: DecidingMetric | None
) -> tuple[int, Weights]:
    """Return the number and the weights of the round that --round names."""
    last = checkpoint.state.round
    if choice in ("last", str(last)):
        return last, checkpoint.state.weights

    files: dict[int, Path] = {}
    best = best_row(checkpoint.metrics, metric).get("round")
    if best is not None:
        files[best] = folder / "models/best.safetensors"
    for file in folder.glob("models/round-*"):
        if (digits := file.stem.removeprefix("round-")).isdecimal():
            files[int(digits)] = file

    number = None
    if choice == "best":
        number = best
    elif choice.isdecimal() and len(choice) <= MAX_ROUND_DIGITS:
        number = int(choice)
    if number is None or number not in files or number > last:
        available = ", ".join(map(str, sorted({*files, last})))
        raise InputError(
            f"--round is {choice[:40]}, and {folder} has kept round {available}. "
            "--keep-every keeps more."
        )

    try:
        # The files in models/ leave out the frozen tensors, which are the same in every round.
        frozen_weights = checkpoint.frozen.select(checkpoint.state.weights)
        weights = frozen_weights | decode(files[number].read_bytes())
        checksum = FrozenTensors.of(weights, checkpoint.hashed_apart).checksum(weights)
        if checksum != checkpoint.metrics[number]["model_sha256"]:
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, KeyError) as error:
        raise InputError(
            f"{files[number]} is missing or damaged. Restore it, or use --round last."
        ) from error
    return number, weights
