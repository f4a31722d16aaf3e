"""Write a fine-tuned pretrained model as a folder that its own library can load.

The folder holds either the whole model, for transformers, timm or torchvision, or only the LoRA
adapter, for peft. Both forms also store the class names and the preprocessing of the inputs.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ..errors import InputError
from ..pretrained.allow_list import allowed_processor_settings, allowed_special_tokens
from ..pretrained.classifier import PretrainedClassifier
from ..pretrained.library_models import build_library_model, quiet_transformers
from ..pretrained.specs import FineTuningSpec, PretrainedSpec, import_library
from ..pretrained.text_inputs import POOLING_FILE, truncating_tokenizer
from ..settings import CUSTOM
from ..updates.weights import Weights, encode, load_weights, weights_of

PILLOW_BICUBIC = 3  # the value of PIL.Image.Resampling.BICUBIC


def write_model_folder(model: PretrainedClassifier, tuning: FineTuningSpec, folder: Path) -> None:
    """Write the whole model in its library's format. LoRA is merged into `model` in place."""
    library_model = _to_library_model(model, tuning)
    if tuning.base.library == "transformers":
        # transformers may give a layer one name in its files and another in its code.
        with quiet_transformers():
            library_model.save_pretrained(folder)
    else:
        (folder / "model.safetensors").write_bytes(encode(weights_of(library_model)))
    _write_config(library_model, model.head_name, tuning, folder)


def write_adapter_folder(model: PretrainedClassifier, tuning: FineTuningSpec, folder: Path) -> None:
    """Write the LoRA matrices and the classification head as a folder that peft can load.

    As a side effect, the LoRA matrices are merged into the weights of `model`.
    """
    body: Any = model.body
    head_name = model.head_name
    for name, _ in body.named_modules():
        if name.endswith(f".{head_name}"):  # peft finds the head by the end of its name.
            raise InputError(f"peft would take {name} for the head. Use --format safetensors.")

    lora_weights = {
        name.replace(".default.", "."): tensor
        for name, tensor in body.state_dict().items()
        if ".lora_" in name
    }
    adapter_weights = {
        f"base_model.model.{name}": tensor.contiguous()
        for name, tensor in (lora_weights | _head_weights(model)).items()
    }
    (folder / "adapter_model.safetensors").write_bytes(encode(adapter_weights))
    adapter_config = replace(
        body.peft_config["default"],
        modules_to_save=[head_name],
        base_model_name_or_path=None if tuning.name == CUSTOM else tuning.name,
        inference_mode=True,
    )
    adapter_config.save_pretrained(folder)
    _write_config(_to_library_model(model, tuning), head_name, tuning, folder)


def merge_lora(model: nn.Module) -> None:
    """Replace each LoRA layer with an equivalent plain layer, whose weight is W + 2 B A."""
    lora_layers: dict[str, Any] = {
        name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")
    }
    for name, layer in lora_layers.items():
        layer.merge()
        model.set_submodule(name, layer.get_base_layer())


def build_tokenizer(base: PretrainedSpec) -> Any:
    """Return the pretrained model's tokenizer, set to truncate and pad texts as the run did."""
    tokenizer = truncating_tokenizer(base)
    pad_id = base.config.get("pad_token_id") or 0
    tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id))
    return tokenizer


def _head_weights(model: PretrainedClassifier) -> Weights:
    """Return the classification head's weights, under the names that the model's library uses."""
    return {f"{model.head_name}.{name}": tensor for name, tensor in model.head.state_dict().items()}


def _to_library_model(model: PretrainedClassifier, tuning: FineTuningSpec) -> Any:
    """Convert a fine-tuned model to the classifier class of transformers, timm or torchvision.

    As a side effect, the LoRA matrices are merged into the weights of `model`.
    """
    library_model, head_name = build_library_model(tuning.base, len(tuning.classes))
    if library_model.get_submodule(head_name).bias is None:
        raise InputError(
            f"{tuning.base.library}'s head for this model has no bias, and the run's has one. Use "
            "--format onnx."
        )
    merge_lora(model)
    load_weights(library_model, model.body.state_dict() | _head_weights(model))
    return library_model


def _write_config(library_model: Any, head_name: str, tuning: FineTuningSpec, folder: Path) -> None:
    """Write the files that describe the layers, the class names and the input preprocessing."""
    if tuning.base.library == "transformers":
        _write_transformers_config(library_model, tuning, folder)
    else:
        _write_json(folder / "config.json", _timm_config(library_model, head_name, tuning))


def _write_transformers_config(library_model: Any, tuning: FineTuningSpec, folder: Path) -> None:
    config = library_model.config
    config.id2label = dict(enumerate(tuning.classes))
    config.label2id = {name: label for label, name in enumerate(tuning.classes)}
    config.architectures = [type(library_model).__name__]
    config.dtype = library_model.dtype
    config.save_pretrained(folder)

    base = tuning.base
    if not base.tokenizer:
        _write_json(folder / "preprocessor_config.json", _image_processor_config(tuning))
        return
    tokenizer = import_library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=build_tokenizer(base),
        model_max_length=base.most_tokens,
        truncation_side=base.truncation_side,
        model_input_names=["input_ids", "attention_mask"],
        **allowed_special_tokens(base),
    )
    tokenizer.save_pretrained(folder)
    pooling_mode = "cls_token" if base.pooling == "first" else "mean_tokens"
    _write_json(folder / POOLING_FILE, {f"pooling_mode_{pooling_mode}": True})


def _image_processor_config(tuning: FineTuningSpec) -> dict[str, Any]:
    """Return the settings of a transformers image processor that prepares images as the run did.

    Some runs crop each image to its center square. They get `BitImageProcessor`, which can be set
    to do the same. Other runs keep the pretrained model's own processor. So do models that take
    their channels in BGR order, which `BitImageProcessor` cannot produce.
    """
    if tuning.base.resizing == "processor" or tuning.base.bgr:
        return allowed_processor_settings(tuning.base)
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"shortest_edge": tuning.side},
        "resample": PILLOW_BICUBIC,
        "do_center_crop": True,
        "crop_size": {"height": tuning.side, "width": tuning.side},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": tuning.base.mean,
        "image_std": tuning.base.std,
    }


def _timm_config(library_model: Any, head_name: str, tuning: FineTuningSpec) -> dict[str, Any]:
    """Return the content of timm's config.json. It is also used for torchvision models."""
    base = tuning.base
    num_classes = len(tuning.classes)
    config: dict[str, Any] = base.config | {
        "num_classes": num_classes,
        "label_names": tuning.classes,
    }
    model_args = config.get("model_args", {})
    if "num_classes" in model_args:  # timm prefers this entry to the one above.
        config["model_args"] = model_args | {"num_classes": num_classes}
    pretrained_config = {
        "input_size": [3, tuning.side, tuning.side],
        "fixed_input_size": not base.takes_any_side,
        "interpolation": "bicubic",
        **({"crop_pct": 1.0, "crop_mode": "center"} if base.library == "timm" else {}),
        "mean": base.mean,
        "std": base.std,
        "classifier": head_name,
    }
    if base.resizing == "processor":
        pretrained_config |= allowed_processor_settings(base)
    if base.library == "timm":
        pretrained_config["first_conv"] = library_model.pretrained_cfg.get("first_conv")
    else:
        config["library"] = base.library
    return config | {"pretrained_cfg": pretrained_config}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(f"{json.dumps(content, indent=2)}\n".encode())
