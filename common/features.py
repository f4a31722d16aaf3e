"""What each side states that it can do when a client joins. `federation.proto` explains each."""

from collections.abc import Collection

from .settings import (
    OWN,
    AttackSettings,
    CompressionSettings,
    Experiment,
    Group,
    PrivacySettings,
    StrategySettings,
)
from .settings.group import choices
from .settings.model import is_torchvision
from .settings.strategy import is_own_class

SENT_ONCE, FROZEN_HASH = "sent-once", "frozen-hash"
TORCHVISION_MODELS, TASK_FILES = "model=torchvision", "task=file"
TABLES, COMPARE_ALONE = "task=table", "compare-alone"
PRETRAINED, PERSONAL = "model=pretrained", "personal"
# The settings that name a part of which the client has a half.
PARTS: dict[str, type[Group]] = {
    "strategy": StrategySettings,
    "compress": CompressionSettings,
    "dp": PrivacySettings,
    "attack": AttackSettings,
}

OURS = (
    SENT_ONCE,
    FROZEN_HASH,
    TORCHVISION_MODELS,
    TASK_FILES,
    TABLES,
    COMPARE_ALONE,
    PRETRAINED,
    PERSONAL,
    *(f"{n}={v}" for n, group in PARTS.items() for v in choices(group.model_fields[n].annotation)),
)
# Those of a peer that states none.
FIRST_RELEASE = (
    *(f"strategy=fed{name}" for name in ("avg", "prox", "avgm", "adam", "yogi", "nova")),
    *("strategy=scaffold", "strategy=own", "dp=none", "dp=central", "dp=local"),
    *("compress=none", "compress=fp16", "compress=int8", "compress=topk", "attack=none"),
)


def shared(stated: Collection[str]) -> frozenset[str]:
    """The features that both this side and its peer have."""
    return frozenset(OURS).intersection(stated or FIRST_RELEASE)


def lacking(stated: Collection[str], experiment: Experiment) -> list[str]:
    """The features that the experiment needs, and that a client does not have."""
    settings, has = experiment.flat(), stated or FIRST_RELEASE
    if is_own_class(settings["strategy"]):
        settings["strategy"] = OWN
    needed = [f"{name}={settings[name]}" for name in PARTS]
    others = {
        TORCHVISION_MODELS: is_torchvision(experiment.model.model),
        TASK_FILES: experiment.files.task,
        PRETRAINED: experiment.model.pretrained,
        PERSONAL: experiment.strategy.personal,
        TABLES: experiment.is_table,
        COMPARE_ALONE: experiment.schedule.compare_alone,
    }
    needed += [feature for feature, is_used in others.items() if is_used]
    return [feature for feature in needed if feature not in has]
