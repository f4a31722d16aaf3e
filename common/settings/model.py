"""Settings of the model, and what can be known about a model from its name alone.

Nothing here imports torch or torchvision, so the settings can be checked before either is loaded.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from ..traits import PartTraits, Trait
from .data import IMAGE_SETTINGS
from .group import CUSTOM, NameOrPath, Section, SettingsGroup, ignored_unless

BATCH_NORM_MODELS = ("all-cnn", "all-cnn-wide", "resnet18")
TABLE_MODELS = ("linear", "mlp", "trees")
MODEL_NAMES = ("small-cnn", "simple-cnn", "lenet", *BATCH_NORM_MODELS, "mlp", "linear")
PRETRAINED = "pretrained"  # The value of `model` when the setting `pretrained` names the model.
HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)

TORCHVISION = "torchvision/"  # The prefix of a torchvision classifier's name.
# Patterns of the names that follow that prefix.
WITHOUT_BATCH_NORM = r"alexnet|vgg\d+|(convnext|squeezenet|swin|vit).*"
WITH_CONSTANT_BUFFERS = r"(maxvit|swin).*"


def is_torchvision(model: str | None, names: str = r"\w{1,60}") -> bool:
    """Return whether `model` is torchvision/NAME, with a NAME that matches the pattern `names`."""
    return bool(re.fullmatch(f"{TORCHVISION}({names})", model or "", re.ASCII))


def is_standard_model(model: str | None) -> bool:
    """Return whether the model is built in or from torchvision, and so needs no user code."""
    return model in (*MODEL_NAMES, *TABLE_MODELS) or is_torchvision(model)


def default_norm(model: str | None) -> str:
    """Return the normalization layer that the model has by default: "batch" or "none"."""
    if is_torchvision(model):
        return "none" if is_torchvision(model, WITHOUT_BATCH_NORM) else "batch"
    return "batch" if model in BATCH_NORM_MODELS else "none"


def _check_model_name(name: str) -> str:
    is_function = re.fullmatch(r"(.+\.py|[\w.]+):\w+", name)
    if is_standard_model(name) or name in (CUSTOM, PRETRAINED) or is_function:
        return name
    raise ValueError(
        f"should be {', '.join(MODEL_NAMES)}, trees, {TORCHVISION}NAME, or a function as in "
        "my_net.py:build"
    )


ModelName = Annotated[str, AfterValidator(_check_model_name)]


class ModelSettings(SettingsGroup):
    """Settings that choose the model's architecture, or a pretrained model and how to tune it."""

    section = Section.MODEL

    model: ModelName | None = None
    """Model, such as mlp, resnet18, trees or FILE.py:FUNCTION. For images, choose small-cnn,
    simple-cnn, lenet, all-cnn, all-cnn-wide, resnet18, mlp, linear, or a torchvision classifier
    such as torchvision/resnet50. For a table, choose linear, mlp or trees. To use your own model,
    name a function that builds it, such as my_net.py:build. By default it is linear for a table,
    simple-cnn for mnist and fashion-mnist, and otherwise small-cnn."""
    activation: Literal["relu", "gelu"] = "relu"
    """Activation function of a built-in model."""
    norm_layer: Literal["none", "batch", "group"] | None = None
    """Normalization layer after each convolution. By default all-cnn, all-cnn-wide and resnet18 use
    `batch`, a torchvision classifier keeps its own layer, and the other models use `none`."""
    pretrained: NameOrPath | None = None
    """Pretrained model to fine-tune. Give a name on the Hugging Face Hub such as
    timm/resnet18.a1_in1k, torchvision/NAME, or a folder. The model gets a new output layer (head),
    except with `chat`. It needs the package extra named pretrained."""
    chat: bool = False
    """Fine-tune the language model in `pretrained` on chats. The chats are in JSON Lines files.
    Without `dataset`, each client brings its own."""
    max_tokens: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """Truncate each chat to this many tokens. By default it is 512, or the model's limit if that is
    lower."""
    tune: Literal["head", "lora", "all"] | None = None
    """Part of a pretrained model to train. `head` trains only the output layer, `lora` trains
    low-rank adapters (LoRA), and `all` trains every weight. Each choice has its own defaults for
    local training. By default it is `head`, or `lora` with `chat`."""
    lora_rank: Annotated[int, Field(ge=1, le=256)] = 8
    """Rank of the two LoRA matrices."""
    lora_freeze_a: bool = False
    """Keep the first LoRA matrix at its random initial values. Averaging the clients' adapters is
    then exact (FFA-LoRA)."""

    def parts(self) -> Iterator[PartTraits]:
        """Declare which options the chosen model and its fine-tuning exclude or ignore."""
        yield self._pretrained_part()
        yield self._chat_part()
        lora_settings = {"lora_rank": ["lora"], "lora_freeze_a": ["lora"]}
        yield PartTraits(
            f"tune {self.tune or 'unset'}", ignores=ignored_unless(self.tune, lora_settings)
        )

        name = f"model {self.model}"
        yield PartTraits(name, ignores=self._ignored_by_architecture())
        if is_torchvision(self.model, WITH_CONSTANT_BUFFERS):
            yield PartTraits(f"{name}, with its position tables,", traits={Trait.UPLOADS_BUFFERS})
        if self._norm == "batch":
            yield PartTraits(f"{name}, with BatchNorm,", traits={Trait.UPLOADS_BUFFERS})

    @property
    def _norm(self) -> str:
        return self.norm_layer or default_norm(self.model)

    def _pretrained_part(self) -> PartTraits:
        if not self.pretrained:
            advice = "tune is for a pretrained model. Name one with --pretrained."
            return PartTraits(f"model {self.model}", ignores={"tune": advice})
        reasons = {
            setting: f"{setting} is not for a pretrained model. Leave it out."
            for setting in ("recipe", "even_batches", "adjust_logits")
        }
        reasons["share_data"] = "Let each client download the data."
        reasons["recalibration_samples"] = (
            "A pretrained model keeps its BatchNorm statistics. Leave it out."
        )
        return PartTraits(
            f"pretrained {self.pretrained}", ignores=reasons, tolerates=["model", "normalize"]
        )

    def _chat_part(self) -> PartTraits:
        if not self.chat:
            return PartTraits("chat off", ignores={"max_tokens": "It cuts chats. Add --chat."})
        unused = [name for name in IMAGE_SETTINGS if name != "normalize"]
        unused += ["target", "schema", "classes", "target_accuracy", "partition", "alpha"]
        unused += ["min_classes", "slices_per_client", "noniid_ratio"]
        return PartTraits(
            "chat",
            forbids={Trait.NEEDS_CLASS_LABELS: "chats have no classes. Choose another attack."},
            ignores=dict.fromkeys(
                unused, "Chats have no images, columns or classes. Leave it out."
            ),
        )

    def _ignored_by_architecture(self) -> dict[str, str]:
        """Return the settings that this model ignores, such as `norm_layer`, with the reasons."""
        reasons = {}
        if self.model not in MODEL_NAMES:
            reasons["activation"] = "It changes only the built-in models. Leave it out."
        if not is_standard_model(self.model):
            reasons["norm_layer"] = (
                "It changes only the built-in models and torchvision's. Leave it out."
            )
        elif lack := self._reason_for_no_norm():
            reasons["recalibration_samples"] = lack
            if self._norm != "none":  # To ask for no normalization layer is harmless.
                reasons["norm_layer"] = lack
        elif self._norm != "batch":
            reasons["recalibration_samples"] = (
                "It is for BatchNorm's statistics. Set norm_layer to batch."
            )
        return reasons

    def _reason_for_no_norm(self) -> str:
        """Return why the model has no place for a normalization layer, or "" if it has one."""
        if is_torchvision(self.model, WITHOUT_BATCH_NORM):
            return f"{self.model} has no BatchNorm. Leave it out."
        if self.model in TABLE_MODELS:
            return f"{self.model} has no convolutions. Choose another model."
        return ""
