"""Which of a run's settings had any effect on it."""

from pathlib import Path
from typing import Any

from ...common.settings import (
    DATASET_NAMES,
    MODEL_NAMES,
    OWN,
    PRIVATE,
    Experiment,
    StrategySettings,
    TrainingSettings,
)
from ...common.settings.combinations import has_effect
from ...common.tables.reading import SUFFIXES

SPLIT = ("partition", "alpha", "min_classes", "min_samples", "slices_per_client", "noniid_ratio")
OF_PIXELS = ("augment", "normalize", "flip", "shift", "even_batches", "adjust_logits")
OF_IMAGES = ("image_size", "grey", *OF_PIXELS)
UPLOADS = ("dp", "secure_aggregation", "compress", "aggregator", *StrategySettings.model_fields)


def has_own_sites(experiment: Experiment) -> bool:
    """Whether the data comes as sites, so that fedloom has split nothing."""
    dataset = experiment.data.dataset
    if dataset == PRIVATE or not experiment.is_table:
        return dataset == PRIVATE
    # By the time of a report the data may be gone, and then only its name tells a file.
    path = Path(dataset)
    is_file = path.is_file() if path.exists() else path.suffix.lower() in SUFFIXES
    return bool(experiment.table.site_column) or not is_file


def in_doubt(experiment: Experiment) -> tuple[str, ...]:
    """Those that a user's fit, optimiser or sites may leave unused. No run stores if it had any."""
    task, own_data = experiment.files.task, experiment.data.dataset not in DATASET_NAMES
    of_loop = (*TrainingSettings.model_fields, "lr_schedule", "lr_decay", "lr_decay_every")
    return of_loop * bool(task or experiment.model.model == OWN) + SPLIT * bool(task and own_data)


def effective_settings(experiment: Experiment) -> dict[str, Any]:
    s = experiment.flat()
    unused_if: list[tuple[object, tuple[str, ...]]] = [
        (has_own_sites(experiment), SPLIT),
        (experiment.is_table, (*OF_IMAGES, "activation", "norm_layer")),
        (s["dataset"] in (*DATASET_NAMES, OWN), ("image_size", "grey")),
        (s["dataset"] == OWN, OF_PIXELS),
        (not s["recalibration_samples"], ("recalibration_samples",)),
        (not s["partition"].endswith("dirichlet"), ("alpha",)),
        (s["partition"] == "iid", ("noniid_ratio",)),
        (s["noniid_ratio"] == 0, ("partition", "alpha", "slices_per_client")),
        (s["model"] not in MODEL_NAMES, ("activation", "norm_layer")),
        (s.get("pretrained"), ("model", "normalize")),
        (s.get("clients_per_round"), ("fraction",)),
        (s["lr_decay"] == 1, ("lr_decay_every",)),
        (s["centralised"], (*UPLOADS, "compare_alone", "attack", "select")),
        (s.get("buffer"), ("select", "client_dropout")),
    ]
    unused = {name for applies, names in unused_if if applies for name in names}
    return {name: value for name, value in s.items() if name not in unused and has_effect(name, s)}
