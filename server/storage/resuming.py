"""Where a run starts: at round 0, or after its folder's last round, if that is the same run."""

from dataclasses import replace

from ...common.errors import InputError
from ...common.settings import Experiment
from ...common.tasks.problem import Problem
from ...common.updates.frozen import Frozen
from ...common.updates.layout import Layout, first_difference
from ...common.updates.weights import Weights
from ..state import GlobalState
from .checkpoint import Checkpoint, load_checkpoint
from .results import RESULTS
from .run_folder import RunFolder


def first_checkpoint(
    folder: RunFolder, experiment: Experiment, problem: Problem, layout: Layout, first: Weights
) -> Checkpoint:
    """`first` are the weights with which a new run would begin."""
    settings, classes = experiment.flat(), list(problem.classes) if problem.of_images else []
    if not (saved := load_checkpoint(folder.path)):
        if taken := [name for name in RESULTS if (folder.path / name).exists()]:
            raise InputError(
                f"{folder.path} has a {taken[0]} and no checkpoint to resume from. "
                "Choose another --out, so that it is not overwritten."
            )
        return Checkpoint(
            run=folder.new_run_id(settings),
            settings=settings,
            partition_hash=problem.partition_hash,
            state=GlobalState(0, first),
            classes=classes,
            notes={"schema": problem.schema.text} if problem.schema else {},
            frozen=Frozen.of(first, layout.frozen),
            hashed_apart=sorted(layout.frozen),
        )

    _refuse_another_experiment(folder, saved, experiment, problem.partition_hash)
    _refuse_another_model(folder, saved, experiment, layout, first)
    settings["rounds"] = max(experiment.schedule.rounds, saved.state.round)
    if "releases" in saved.notes and experiment.privacy.dp_epsilon:
        settings["rounds"] = saved.settings["rounds"]  # those for which the noise was calibrated
    if saved.frozen.names != layout.frozen:
        saved = replace(saved, frozen=Frozen.of(saved.state.weights, layout.frozen))
    return replace(saved, settings=settings, classes=classes)


def _refuse_another_experiment(
    folder: RunFolder, saved: Checkpoint, experiment: Experiment, partition_hash: str
) -> None:
    before, now = Experiment.pick(saved.settings).flat(), experiment.flat()
    if 0 < before.get("lr_horizon", 0) < experiment.schedule.rounds:
        raise InputError(
            f"{folder.path} has a cosine schedule that ends with round {before['lr_horizon']}, so "
            "it cannot be extended past that. Choose another --out for a longer run."
        )
    if changes := [
        f"{name} was {before.get(name, 'unset')} and is now {now.get(name, 'unset')}"
        for name in before | now
        if name != "rounds" and before.get(name) != now.get(name)
    ]:
        raise InputError(
            f"{folder.path} holds another experiment: {'; '.join(changes)}. Choose another "
            f"--out, or resume it with --config {folder.path / 'config.toml'}."
        )
    if saved.partition_hash != partition_hash:
        cure = "Choose another --out" if experiment.is_table else "Check --data-dir"
        raise InputError(
            f"{folder.path} was trained on other data: partition_hash was "
            f"{saved.partition_hash} and is now {partition_hash}. {cure}."
        )


def _refuse_another_model(
    folder: RunFolder, saved: Checkpoint, experiment: Experiment, layout: Layout, first: Weights
) -> None:
    ours, stored = layout.signature(first), layout.signature(saved.state.weights)
    difference, init = first_difference(ours, stored, "this one"), experiment.files.init
    if not difference and init and init.exists():
        began = Frozen.of(first, saved.hashed_apart).checksum(first)
        if began != saved.metrics[0]["model_sha256"]:
            difference = f"it began from other weights than {init} has now"
    if difference:
        raise InputError(f"{folder.path} holds another model: {difference}. Choose another --out.")
