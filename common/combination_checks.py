"""Check that a run's settings and components, such as its strategy, can work together.

A component is called a *part* here. Its *traits* are the properties that other parts may conflict
with.

The command line, the Python API, the server and the client all use it, in two stages:

1. `check_settings` runs before any data is loaded, on what the settings alone show.
2. `check_parts` runs again when the user's code or the model is known, and adds their traits.

No pair of parts is listed here. Each part declares its own traits (see `traits.py`), and this
module collects the declarations. The same declarations say which settings have no effect in a run,
both to refuse such a setting and to leave it out of the report.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from .errors import InputError
from .find_class import find_part
from .privacy.mechanisms import privacy_of
from .settings import PRIVATE, Experiment
from .settings.config import GROUP_OF_SETTING
from .settings.data import IMAGE_SETTINGS, TableSettings
from .settings.fit import REGRESSION_SETTINGS, ROUND_SETTINGS, SGD_SETTINGS, USE_SGD
from .settings.validation import validate_experiment, validate_runtime
from .traits import PartTraits, Trait, refuse_conflicts

if TYPE_CHECKING:
    from .strategies.fedavg import FedAvg
    from .updates.layout import UpdateLayout

REAL_NETWORK = PartTraits(
    "real clients",
    forbids={
        Trait.SIMULATION_ONLY: (
            "a real client has its own speed, and sees no other client's update. Use simulate, or "
            "leave it out."
        )
    },
)


def check_settings(
    values: Mapping[str, Any], accepted: Collection[str] = (), parts: Iterable[PartTraits] = ()
) -> None:
    """Raise an InputError if the settings cannot work together. No data or user code is loaded.

    Args:
        values: The settings that the user gave, by name, each already validated on its own.
        accepted: The names of all settings that the command takes, which show what the command
            does. Without them, the values are checked as those of any training run.
        parts: Further parts of the run, such as those that the user's task declares.
    """
    validate_runtime(values, accepted)
    if accepted and "clients" not in accepted:
        return  # The command has no experiment. A client, for example, gets it from its server.

    experiment = Experiment.from_values(values)
    counts_later = experiment.data.partition == "natural" or experiment.table.site_column
    validate_experiment(experiment, knows_clients="clients" in values or not counts_later)

    only_splits_data = accepted and "model" not in accepted
    if only_splits_data:
        all_parts = [*experiment.data.parts()]
    else:
        all_parts = [*parts, *_experiment_parts(experiment), *_server_parts(experiment)]
    if "host" in accepted:
        all_parts.append(REAL_NETWORK)

    _refuse_ignored_settings({**values, **experiment.to_dict()}, all_parts)
    refuse_conflicts(all_parts)


def check_parts(
    experiment: Experiment,
    strategy: "FedAvg",
    parts: Iterable[PartTraits] = (),
    *,
    on_client: bool = False,
) -> None:
    """Raise an InputError if the strategy, model or user's code conflicts with the settings.

    Args:
        experiment: The run's settings.
        strategy: The run's strategy, built-in or the user's.
        parts: The parts that settings cannot show, such as a task's `fit` or a model's buffers.
        on_client: Leave out the parts that depend on settings that a client is never sent.
    """
    all_parts = [*parts, *_experiment_parts(experiment, type(strategy))]
    if not on_client:
        all_parts += _server_parts(experiment)
    refuse_conflicts(all_parts)


def model_parts(layout: "UpdateLayout") -> list[PartTraits]:
    """Return the properties of a model that can conflict with a run's settings.

    They are having buffers that are uploaded, and having BatchNorm statistics that stay on each
    client. `check_parts` compares them with the settings.
    """
    parts = []
    if buffer := next(layout.entries_of_kind("buffer"), None):
        name = f"The model, with its buffer {buffer.name},"
        parts.append(PartTraits(name, traits={Trait.UPLOADS_BUFFERS}))
    if statistics := sorted(name for name in layout.personal if name.endswith("running_mean")):
        name = f"The model, with its personal buffer {statistics[0]},"
        parts.append(PartTraits(name, traits={Trait.KEEPS_BATCH_STATISTICS}))
    return parts


def ignored_settings(experiment: Experiment) -> set[str]:
    """Return the settings that have no effect in this run, and must be left at their defaults."""
    return {name for part in _experiment_parts(experiment) for name in part.ignores}


def unused_settings(experiment: Experiment) -> set[str]:
    """Return the names of all settings that have no effect in this run.

    `ignored_settings` returns only those that the user must leave at their defaults. This function
    also returns those for which any value is accepted.
    """
    parts = _experiment_parts(experiment)
    return {name for part in parts for name in (*part.ignores, *part.tolerates)}


def _refuse_ignored_settings(values: Mapping[str, Any], parts: Iterable[PartTraits]) -> None:
    """Raise InputError if the user has changed a setting that has no effect in this run."""
    for part in parts:
        for name, reason in part.ignores.items():
            default = GROUP_OF_SETTING[name].model_fields[name].default
            if values.get(name, default) != default:
                raise InputError(f"{name} has no effect with {part.name}. {reason}")


def _experiment_parts(
    experiment: Experiment, strategy_class: "type[FedAvg] | None" = None
) -> Iterator[PartTraits]:
    """Yield a description of each component of a run, for finding conflicts between them.

    The components include the kind of data, the privacy mechanisms and the strategy. A description
    says which properties a component has, which it forbids in others, and which settings it
    ignores. Only settings that both the server and the clients know are used.
    """
    # These import torch, for which `fedloom --help` and a client that is connecting must not wait.
    from .strategies import strategy_parts
    from .updates import codecs
    from .updates.codecs.codec import Codec

    yield _data_kind_part(experiment)
    yield from _solver_parts(experiment)
    yield from experiment.parts()
    yield from privacy_of(experiment).parts()
    yield from strategy_parts(experiment.strategy.strategy, strategy_class)

    compress = experiment.compression.compress
    if compress != "none" and getattr(
        find_part(codecs.__name__, compress, Codec), "feedback", False
    ):
        yield PartTraits(
            f"compress {compress}, with error feedback,", traits={Trait.KEEPS_CLIENT_STATE}
        )


def _data_kind_part(experiment: Experiment) -> PartTraits:
    """Return the settings that have no effect on this run's kind of data, with the reasons.

    A table ignores the settings for images. Any other data ignores the settings for tables.
    """
    if experiment.is_table:
        names = (*IMAGE_SETTINGS, "recipe", "activation", "recalibration_samples", "share_data")
        reasons = {
            name: f"{name} is for images, and not for a table. Leave it out." for name in names
        }
        advice = "its sites are the files of a folder, or the values of --site-column."
        forbids = {Trait.NEEDS_WRITERS: f"{advice} Leave out --partition."}
        return PartTraits("a table", ignores=reasons, forbids=forbids)
    reasons = {
        name: f"{name} is for a table. Name the column to predict with --target."
        for name in TableSettings.model_fields
        if name != "target"
    }
    if not experiment.model.chat:
        del reasons["site_column"]  # Images in Parquet files have columns too.
    return PartTraits("data that is not a table", ignores=reasons)


def _solver_parts(experiment: Experiment) -> Iterator[PartTraits]:
    """Yield the settings that have no effect on the chosen kind of model, with the reasons.

    For example, boosted trees ignore the settings for training by SGD.
    """
    name = f"model {experiment.model.model}"
    if experiment.model.model == "trees":
        reasons = dict.fromkeys(REGRESSION_SETTINGS, "It is for a regression. Leave it out.")
        reasons |= dict.fromkeys(SGD_SETTINGS, "It is for training by SGD. Leave it out.")
        yield PartTraits(name, ignores=reasons, tolerates=["fraction", "min_clients"])
        return
    yield PartTraits(name, ignores={"depth": "Use --model trees."})
    if experiment.is_regression:
        yield PartTraits(
            "solver exact",
            ignores=dict.fromkeys((*SGD_SETTINGS, *ROUND_SETTINGS), USE_SGD),
            tolerates=["rounds", "fraction", "min_clients"],
        )


def _server_parts(experiment: Experiment) -> Iterator[PartTraits]:
    """Yield the rules by which the settings for scoring can conflict with the rest of a run.

    For example, personalized models require --compare-alone. Only the server can check these rules,
    since clients are not sent all of those settings.
    """
    compare_alone = experiment.schedule.compare_alone
    if not (compare_alone or experiment.baseline.centralised):
        reason = "personal models are always shown beside training alone. Add --compare-alone."
        yield PartTraits("compare_alone off", forbids={Trait.PERSONAL_MODELS: reason})

    # In these runs a holdout is useful even if its scores must stay on the clients.
    sites_keep_scores = (
        experiment.data.dataset == PRIVATE
        or compare_alone
        or experiment.model.chat
        or experiment.is_table
    )
    if experiment.data.holdout and not sites_keep_scores:
        yield PartTraits("holdout", traits={Trait.UPLOADS_SCORES})

    if experiment.strategy.personal and not (
        experiment.receives_scores or experiment.data.validation
    ):
        reason = (
            "the server has no whole model to score on a test set, and under dp or "
            "secure_aggregation the clients withhold their own scores. Leave out patience."
        )
        yield PartTraits("personal", forbids={Trait.NEEDS_SCORES: reason})
