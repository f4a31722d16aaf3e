"""A base's own classifier, built by its library. The configuration may be a stranger's, so nothing
in it may name code, a file or a download."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import safetensors.torch
import torch
from torch import nn

from ..errors import InputError
from ..text import listed, plain
from .base import Base, library

UNSAFE = re.compile(
    r"_.*|auto_map|custom_pipelines|quantization_config|.*implementation.*|.*backbone.*"
    r"|transformers_weights|.*kernel(s|_config)|id2label|label2id|num_labels|problem_type|.*dtype"
)
TIMM_WORDS = ("global_pool", "act_layer", "norm_layer")  # the only arguments that may be text


def safe_config(config: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in config.items() if not UNSAFE.fullmatch(name)}
    return {name: safe_config(v) if isinstance(v, dict) else v for name, v in kept.items()}


@contextmanager
def quiet() -> Iterator[None]:
    """transformers would report that the head is new, and draw a bar for loading."""
    logging = library("transformers").utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def native(base: Base, classes: int) -> tuple[nn.Module, str]:
    """The classifier, and the name of its last layer. That one's weights are to be replaced, and so
    are all others unless this machine has the base's."""
    if isinstance(base.source, Path) and not base.source.is_dir():  # It is another machine's.
        base = base.model_copy(update={"source": None})
    model: nn.Module
    if base.library == "transformers":
        model, missing = _transformers(base, classes)
        head = _head_of(model, classes)
    else:
        model, missing = _by_name(base, classes), []
        head = _head_of(model, classes)
        if isinstance(source := base.source, Path):
            missing = _load(model, safetensors.torch.load_file(source / "model.safetensors"), head)
        elif source:
            missing = _load(model, torchvision_weights(source, download=False), head)
    if lacking := [name for name in missing if not name.startswith(f"{head}.")]:
        raise InputError(f"The pretrained model has no weights for {listed(sorted(lacking), 3)}.")
    return model.eval(), head


def torchvision_weights(name: str, *, download: bool) -> dict[str, torch.Tensor]:
    weights = library("torchvision.models").get_model_weights(name).DEFAULT
    file = Path(torch.hub.get_dir(), "checkpoints", Path(urlparse(weights.url).path).name)
    if not (download or file.exists()):
        raise InputError(f"This machine has no copy of torchvision/{name}.")
    try:
        return dict(weights.get_state_dict(check_hash=True, weights_only=True, map_location="cpu"))
    except Exception as error:
        raise InputError(
            f"Cannot get torchvision/{name} ({type(error).__name__}). Check the network, or save "
            f"{weights.url} as {file}."
        ) from error


def torchvision_options(name: str) -> dict[str, bool]:
    """These two were trained on inputs of another scale, and their auxiliary heads are idle."""
    old = {"aux_logits": False, "init_weights": False, "transform_input": True}
    return old if name in ("googlenet", "inception_v3") else {}


def _by_name(base: Base, classes: int) -> Any:
    name, options = str(base.config.get("architecture")), base.config.get("model_args", {})
    if base.library == "torchvision":
        models = library("torchvision.models")
        if name in models.list_models(module=models):
            return models.get_model(name, num_classes=classes, **torchvision_options(name))
    elif re.fullmatch(r"\w+", name) and (timm := library("timm")).is_model(name):
        if odd := [n for n, v in options.items() if not _is_plain(n, v)]:
            raise InputError(f"The pretrained model's argument {plain(odd[0])} is not a plain one.")
        return timm.create_model(name, **options | {"num_classes": classes})
    raise InputError(f"The {base.library} on this machine has no {plain(name)}. Upgrade it.")


def _is_plain(name: str, value: object) -> bool:
    if isinstance(value, list):
        return all(_is_plain(name, each) for each in value)
    is_number = isinstance(value, int | float | None) and not name.startswith("pretrained")
    return is_number or (isinstance(value, str) and name in TIMM_WORDS)


def _transformers(base: Base, classes: int) -> tuple[Any, list[str]]:
    """A text's classifier scores each token. The head is linear, so the mean of those scores is the
    score of the tokens' mean, and transformers itself can load a model that pools by the mean."""
    transformers = library("transformers")
    kind = getattr(
        transformers, f"AutoModelFor{'Token' if base.tokenizer else 'Image'}Classification"
    )
    config = transformers.AutoConfig.for_model(**safe_config(base.config))
    config.num_labels, config.use_cache = classes, False
    options = {"trust_remote_code": False, "dtype": torch.float32}
    with quiet():
        if not base.source:
            return kind.from_config(config, **options), []
        model, report = kind.from_pretrained(
            base.source,
            config=config,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    return model, [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]


def _head_of(model: nn.Module, classes: int) -> str:
    layers = [(n, layer) for n, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    if not layers or layers[-1][1].out_features != classes:
        raise InputError("This pretrained model does not end in one linear layer. Choose another.")
    return str(layers[-1][0])


def _load(model: nn.Module, weights: dict[str, torch.Tensor], head: str) -> list[str]:
    """Returns what they lack."""
    # torchvision's DenseNets were saved with names such as norm.1, which are now norm1.
    dense = re.compile(r"(denselayer\d+\.(?:norm|relu|conv))\.([12]\.)")
    kept = {dense.sub(r"\1\2", n): t for n, t in weights.items() if not n.startswith(f"{head}.")}
    missing = model.load_state_dict(kept, strict=False).missing_keys
    return [name for name in missing if not name.endswith("num_batches_tracked")]
