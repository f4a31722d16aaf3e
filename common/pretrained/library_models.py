"""Build a pretrained model with its own library: timm, torchvision or transformers.

The configuration may come from an untrusted server, so a library gets only the part of it that
`allow_list.py` accepts.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..text import format_list, sanitize
from .allow_list import (
    allowed_timm_arguments,
    allowed_transformers_config,
    check_architecture_config,
)
from .specs import PretrainedSpec, import_library


def build_library_model(base: PretrainedSpec, classes: int) -> tuple[nn.Module, str]:
    """Return a new timm, torchvision or transformers classifier, and the name of its last layer.

    The caller must replace the last layer's weights. The other layers have the pretrained weights
    if this machine has them, and random ones otherwise.
    """
    source = base.source
    if isinstance(source, Path) and not source.is_dir():  # The folder is on another machine.
        source = None
    model: nn.Module
    if base.library == "transformers":
        model, missing = _build_transformers_model(base, source, classes)
        head_name = _find_head(model, classes)
    else:
        model = _build_by_architecture(base, classes)
        head_name = _find_head(model, classes)
        missing = _load_backbone_weights(model, base, source, head_name) if source else []
    missing = [name for name in missing if not name.startswith(f"{head_name}.")]
    if missing:
        names = format_list(sorted(missing), 3)
        raise InputError(f"The pretrained model has no weights for {names}.")
    return model.eval(), head_name


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Stop transformers from drawing progress bars, and from warning that the head is new."""
    logging = import_library("transformers").utils.logging
    level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()


def fetch_torchvision_weights(name: str, *, download: bool) -> None:
    """Download a torchvision classifier's default weights, and check that they hold no code."""
    weights = import_library("torchvision.models").get_model_weights(name).DEFAULT
    file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    if not (download or file.exists()):
        raise InputError(f"This machine has no copy of torchvision/{name}.")
    try:
        weights.get_state_dict(check_hash=True, weights_only=True, map_location="cpu")
    except Exception as error:
        raise InputError(
            f"Cannot get torchvision/{name} ({type(error).__name__}). Check the network, or save "
            f"{weights.url} as {file}."
        ) from error


def read_timm_config(folder: Path) -> dict[str, Any]:
    """Return what config.json in timm's format says about a model's inputs and its classes."""
    inputs, _, _ = import_library("timm.models._hub").load_model_config_from_path(folder)
    return dict(inputs)


def torchvision_options(name: str) -> dict[str, int]:
    """Return the arguments that a torchvision classifier needs to match its pretrained weights."""
    if name in ("googlenet", "inception_v3"):
        # These were trained on inputs of another scale, and their auxiliary heads are not used.
        return {"aux_logits": False, "init_weights": False, "transform_input": True}
    return {"image_size": 518} if name == "vit_h_14" else {}


def _build_by_architecture(base: PretrainedSpec, classes: int) -> Any:
    """Build an untrained timm or torchvision model from the name of its architecture."""
    name = str(base.config.get("architecture"))
    check_architecture_config(base)
    if base.library == "torchvision":
        models = import_library("torchvision.models")
        if name in models.list_models(module=models):
            return models.get_model(name, num_classes=classes, **torchvision_options(name))
    elif re.fullmatch(r"\w+", name) and import_library("timm").is_model(name):
        return _create_timm_model(base, classes, {})
    raise InputError(f"The {base.library} on this machine has no {sanitize(name)}. Upgrade it.")


def _create_timm_model(base: PretrainedSpec, classes: int, weights: dict[str, Tensor]) -> Any:
    """Build a timm model, and let timm load `weights` into it unless there are none."""
    name = base.config["architecture"]
    arguments = allowed_timm_arguments(name, base.config.get("model_args", {}))
    # Without these, timm would describe the architecture's default weights, and download them.
    overlay: dict[str, Any] = {"state_dict": weights, "num_classes": classes, "label_offset": 0}
    if not base.takes_any_side:
        overlay["input_size"] = (3, base.side, base.side)
    return import_library("timm").create_model(
        name,
        pretrained=bool(weights),
        pretrained_cfg_overlay=overlay,
        **arguments | {"num_classes": classes},
    )


def _build_transformers_model(
    base: PretrainedSpec, source: Path | str | None, classes: int
) -> tuple[Any, list[str]]:
    """Build a transformers classifier. Return it and the names of the weights that did not load.

    A text model is built as a token classifier, which applies a linear head to each token.
    Averaging those logits gives the same result as applying the head to the average of the tokens'
    features. So transformers itself can load an exported model that averages its tokens' features.
    """
    transformers = import_library("transformers")
    if base.tokenizer:
        auto_model = transformers.AutoModelForTokenClassification
    else:
        auto_model = transformers.AutoModelForImageClassification
    config = transformers.AutoConfig.for_model(**allowed_transformers_config(base.config))
    config.num_labels = classes
    config.use_cache = False
    options = {"trust_remote_code": False, "dtype": torch.float32}
    with quiet_transformers():
        if not source:
            model, missing = auto_model.from_config(config, **options), []
        else:
            model, report = auto_model.from_pretrained(
                source,
                config=config,
                use_safetensors=True,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
            missing = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    for name in base.omitted_layers:
        model.set_submodule(name, nn.Identity(), strict=True)
    return model, [name for name in missing if name.partition(".")[0] not in base.omitted_layers]


def _find_head(model: nn.Module, classes: int) -> str:
    """Return the name of the model's last linear layer, which must have one output per class."""
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    # Some models of transformers, such as XLM-RoBERTa, list their head before their backbone.
    backbone = set(getattr(model, "base_model", nn.Identity()).modules())
    layers.sort(key=lambda layer: layer[1] not in backbone)
    if not layers or layers[-1][1].out_features != classes:
        raise InputError("This pretrained model does not end in one linear layer. Choose another.")
    return str(layers[-1][0])


def _load_backbone_weights(
    model: nn.Module, base: PretrainedSpec, source: Path | str, head_name: str
) -> list[str]:
    """Load all weights but the head's, and return the names of those that were not loaded.

    Published weights can have the names and shapes of an earlier version of the library. Only its
    own loader converts them, and that builds the original classifier with the original head.
    """
    if isinstance(source, str):
        fetch_torchvision_weights(source, download=False)
        original = import_library("torchvision.models").get_model(source, weights="DEFAULT")
        weights = original.state_dict()
    else:
        weights = safetensors.torch.load_file(source / "model.safetensors")
        if base.library == "timm" and weights:
            saved = read_timm_config(source) | base.config.get("model_args", {})
            classes = saved.get("num_classes", 1000)
            weights = _create_timm_model(base, classes, weights).state_dict()
    state = model.state_dict()  # It carries the layers' versions, without which MNASNet fails.
    backbone = [name for name in state if not name.startswith(f"{head_name}.")]
    state.update({name: weights[name] for name in backbone if name in weights})
    model.load_state_dict(state)
    missing = [name for name in backbone if name not in weights]
    return [name for name in missing if not name.endswith("num_batches_tracked")]
