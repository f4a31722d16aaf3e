"""Named sets of defaults for images. Any setting that a user gives beats the recipe's."""

from collections.abc import Mapping
from typing import Any

FAST = {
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
BEST = FAST | {"model": "all-cnn-wide", "rounds": 80, "shift": 2}
RECIPES = {"fast": FAST, "best": BEST}


def of_recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    """Without the ingredients that the user's own choices leave no room for."""
    unfit_if = [
        (given.get("dataset") in ("mnist", "digits"), ("flip",)),  # A mirrored digit is none.
        (given.get("dataset") == "digits", ("shift",)),  # It is only 8 pixels wide.
        (given.get("augment"), ("flip", "shift")),
        (given.get("strategy", "fedavgm") != "fedavgm", ("server_lr", "server_momentum")),
        (given.get("optimizer", "sgd") != "sgd", ("lr",)),
        (given.get("centralised"), ("strategy", "server_lr", "server_momentum")),
        (given.get("dp") == "record", ("adjust_logits", "even_batches")),
    ]
    unfit = {name for applies, names in unfit_if if applies for name in names}
    return {n: v for n, v in RECIPES.get(given.get("recipe") or "", {}).items() if n not in unfit}
