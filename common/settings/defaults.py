"""Defaults that depend on other settings: on the recipe, the kind of data, the strategy or privacy.

Each function takes the settings that the user gave, by name. A setting that the user gave always
overrides a default from here.

A stored run must resume with the defaults that it began with. So a default is changed only for the
newest `defaults_version`, which the checkpoint records. See `server/storage/resume.py`.
"""

from collections.abc import Mapping
from typing import Any

from .data import PRIVATE, DataSettings
from .fit import REGRESSION_SETTINGS, ROUND_SETTINGS, SGD_SETTINGS
from .methods import ROBUST_AGGREGATORS, min_robust_updates
from .model import MODEL_NAMES, PRETRAINED
from .privacy import MIN_MASKED_CLIENTS
from .training import RoundSettings, TrainingSettings

FAST_RECIPE = {
    "model": "all-cnn",
    "lr": 0.1,
    "lr_schedule": "cosine",
    "weight_decay": 5e-4,
    "flip": True,
    "even_batches": True,
    "adjust_logits": True,
    "strategy": "fedavgm",
    "server_lr": 1.3,
    "server_momentum": 0.4,
}
BEST_RECIPE = FAST_RECIPE | {"model": "all-cnn-wide", "rounds": 80, "shift": 2}
RECIPES = {"fast": FAST_RECIPE, "best": BEST_RECIPE}

# A table of a few hundred rows gives few steps, so the learning rate is high. Gradient clipping
# keeps such steps safe on any columns.
TABLE_DEFAULTS = {"model": "linear", "batch_size": 16, "lr": 0.05, "grad_clip": 1.0}
EXACT_DEFAULTS = {"model": "linear", "fraction": 1.0, "validation": 0.1}
TREE_DEFAULTS = EXACT_DEFAULTS | {"rounds": 100, "lr": 0.1, "eval_every": 20}
TREE_PATIENCE = {"patience": 10}  # It needs validation rows.
# Clipped gradients are small, and a large batch averages out more of the noise.
RECORD_DP_DEFAULTS = {"batch_size": 256, "lr": 2.0, "momentum": 0.0}
TUNING_DEFAULTS: dict[str, dict[str, Any]] = {
    # An epoch that trains only the head is cheap.
    "head": {"lr": 3e-3, "batch_size": 32, "local_epochs": 5, "fraction": 1.0},
    "lora": {"lr": 1e-3, "batch_size": 16},
    "all": {"lr": 1e-4, "batch_size": 16},
}
# FlowerTune and OpenFedLLM take ten steps a round on chats of up to 512 tokens, and transformers'
# Trainer clips gradients at 1.
CHAT_DEFAULTS = {"local_steps": 10, "grad_clip": 1.0}
DEFAULT_MAX_TOKENS = 512
# These are not in the strategies' own files, because a client reads its settings without torch.
STRATEGY_DEFAULTS: dict[str, dict[str, Any]] = {"moon": {"mu": 1.0}, "ditto": {"mu": 0.1}}
# The settings that one of the presets above, or the choice of a data set, may set.
PRESET_SETTINGS = frozenset(
    [*BEST_RECIPE, *TABLE_DEFAULTS, *RECORD_DP_DEFAULTS, *TUNING_DEFAULTS["head"]]
) | {"mu", "optimizer", "normalize", "local_steps"}
# The settings that select a preset.
PRESET_SELECTORS = (
    "recipe",
    "dataset",
    "target",
    "pretrained",
    "chat",
    "tune",
    "dp",
    "strategy",
    "optimizer",
    "solver",
)

# Twenty rounds on a small set of images take too few steps to learn, unless the batches are small.
MIN_STEPS_PER_PASS = 160
MIN_BATCH_SIZE = 8
DIGITS_TRAINING_IMAGES = 1437
# Sites rarely have many images. As for a table, this size needs no knowledge of their number.
PRIVATE_IMAGES_BATCH_SIZE = 16


def implied_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on other settings, such as a table's batch size."""
    recipe = _recipe_defaults(given)
    solver = {"solver": given.get("solver") or default_solver(given)} if is_table(given) else {}
    given = recipe | dict(given) | solver

    has_sites = is_table(given) or given.get("chat")
    has_private_data = has_sites or given.get("test_data") or given.get("classes")
    dataset = given.get("dataset", PRIVATE if has_private_data else "cifar10")
    lacks_test_set = (dataset == PRIVATE or has_sites) and not given.get("test_data")
    # A site that keeps its scores still needs them to see what tuning on chats has gained.
    is_scored = may_send_scores(given) or given.get("chat")
    needs_holdout = lacks_test_set and is_scored and not given.get("centralised")
    defaults = {
        "dataset": dataset,
        "model": "simple-cnn" if dataset in ("mnist", "fashion-mnist") else "small-cnn",
        "min_clients": default_min_clients({**given, "dataset": dataset}),
        "holdout": 0.2 if needs_holdout or compares_alone(given) else 0.0,
        "compare_alone": compares_alone(given),
    }
    if given.get("site_column") and not has_sites:  # The data is images.
        defaults["partition"] = "natural"
    defaults |= STRATEGY_DEFAULTS.get(given.get("strategy", ""), {})
    defaults |= _training_defaults(given)
    defaults |= recipe | solver
    if given.get("lr_schedule") == "cosine":
        defaults["lr_horizon"] = given.get("rounds", RoundSettings().rounds)
    return defaults


def default_solver(given: Mapping[str, Any]) -> str:
    """Return how a table's model is fitted if the user has not set `solver`."""
    model = given.get("model") or "linear"
    if has_first_defaults(given) and model != "trees":
        return "sgd"
    if given.get("pretrained") or model not in ("linear", "trees"):
        return "sgd"
    only_exact = (*REGRESSION_SETTINGS, "leave_site_out", "time")
    if model == "trees" or any(given.get(name) for name in only_exact):
        return "exact"  # A setting that needs SGD is then refused.
    sets_sgd = any(name in given for name in (*SGD_SETTINGS, *ROUND_SETTINGS, "min_clients"))
    if sets_sgd or given.get("dp", "none") != "none" or given.get("fraction", 1) < 1:
        return "sgd"
    return "exact"


def has_first_defaults(given: Mapping[str, Any]) -> bool:
    """Return whether a run uses the defaults of older releases, so that it resumes unchanged.

    Those releases did not yet record a `defaults_version`.
    """
    return given.get("defaults_version") == 1


def adapts_batch_size(given: Mapping[str, Any]) -> bool:
    """Return whether the default batch size for images follows the size of the data set.

    A recipe, a pretrained model and record-level DP each have a batch size that suits them.
    """
    has_own_size = given.get("recipe") or given.get("pretrained") or given.get("dp") == "record"
    return not (has_own_size or has_first_defaults(given))


def batch_size_for(images: int) -> int:
    """Return the default batch size, halved until a pass over all images takes enough steps."""
    size = TrainingSettings().batch_size
    while size > MIN_BATCH_SIZE and images < size * MIN_STEPS_PER_PASS:
        size //= 2
    return size


def is_table(given: Mapping[str, Any]) -> bool:
    """Return whether the data is a table. A schema file may stand in for `target`."""
    return bool(given.get("target") or given.get("schema"))


def may_send_scores(given: Mapping[str, Any]) -> bool:
    """Return whether the privacy settings let clients send their holdout scores to the server."""
    return given.get("dp", "none") == "none" and not given.get("secure_aggregation")


def has_personal_models(given: Mapping[str, Any]) -> bool:
    """Return whether the settings alone show that each client has a model of its own."""
    return bool(given.get("personal")) or given.get("strategy") == "ditto"


def compares_alone(given: Mapping[str, Any]) -> bool:
    """Return whether personal models are compared with models that each client trains alone.

    This is the setting `compare_alone`, which is on by default for personal models. When clients
    differ much, training alone is nearly as good as any personal model, so a personal model's score
    means little without that comparison.
    """
    default = has_personal_models(given) and not given.get("centralised")
    return bool(given.get("compare_alone", default))


def _recipe_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the preset settings of --recipe, except those that conflict with the user's own."""
    if is_table(given) or given.get("pretrained"):
        return {}  # Such a run is refused, and the message should name only what the user gave.
    dropped = set()
    if given.get("dataset") in ("mnist", "digits"):
        dropped.add("flip")  # A mirrored digit is not a digit.
    if given.get("dataset") == "digits":
        dropped.add("shift")  # These images are only 8 pixels wide.
    if given.get("augment"):
        dropped |= {"flip", "shift"}
    if given.get("strategy", "fedavgm") != "fedavgm":
        dropped |= {"server_lr", "server_momentum"}
    if given.get("optimizer", "sgd") != "sgd":
        dropped.add("lr")
    if given.get("centralised"):
        dropped |= {"strategy", "server_lr", "server_momentum"}
    if given.get("dp") == "record":
        dropped |= {"adjust_logits", "even_batches"}
    recipe = RECIPES.get(given.get("recipe") or "", {})
    return {name: value for name, value in recipe.items() if name not in dropped}


def default_min_clients(given: Mapping[str, Any]) -> int:
    """Return the least number of clients with which a run goes on, if the user has set none."""
    if given.get("solver") == "exact" and given.get("dataset") == PRIVATE:
        return int(given.get("clients", DataSettings().clients))
    if given.get("secure_aggregation"):
        return MIN_MASKED_CLIENTS
    if given.get("aggregator") in ROBUST_AGGREGATORS:
        return min_robust_updates(given["aggregator"], given.get("tolerate") or 1)
    return int(min(2, given.get("clients", 2), given.get("buffer") or 2))


def _training_defaults(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return local training's defaults for the kind of model, data and privacy."""
    if given.get("pretrained"):
        return _tuning_defaults(given)
    if given.get("solver") == "exact":
        if given.get("model") != "trees":
            return EXACT_DEFAULTS
        return TREE_DEFAULTS if given.get("validation") == 0 else TREE_DEFAULTS | TREE_PATIENCE
    if is_table(given):
        # The threshold for a rare class needs validation rows, and the classes are not known yet.
        may_validate = given.get("dp", "none") == "none" and not given.get("buffer")
        if may_validate and not has_first_defaults(given):
            return TABLE_DEFAULTS | {"validation": 0.1}
        return TABLE_DEFAULTS
    has_built_in_model = given.get("model", "mlp") in MODEL_NAMES and not given.get("task")
    sets_optimizer = any(name in given for name in ("lr", "momentum", "optimizer"))
    suits_model = has_built_in_model or not has_first_defaults(given)
    if given.get("dp") == "record" and suits_model and not sets_optimizer:
        return RECORD_DP_DEFAULTS
    if given.get("dataset") == "digits" and adapts_batch_size(given):
        return {"batch_size": batch_size_for(DIGITS_TRAINING_IMAGES)}
    return {}


def _tuning_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults for fine-tuning a pretrained model."""
    tune = given.get("tune") or ("lora" if given.get("chat") else "head")
    defaults = {"model": PRETRAINED, "tune": tune, "optimizer": "adamw"} | TUNING_DEFAULTS[tune]
    if given.get("chat"):
        defaults |= CHAT_DEFAULTS
        if "local_epochs" in given:
            del defaults["local_steps"]
    if not is_table(given):
        defaults["normalize"] = False  # The model normalizes images itself.
        if tune == "head":
            # Adam would take full-size steps against the classes that a site lacks.
            defaults["optimizer"] = "sgd"
    if given.get("optimizer", defaults["optimizer"]) == "sgd":
        defaults["lr"] = 0.003 if tune == "all" else 0.01
    return defaults
