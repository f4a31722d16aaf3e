"""A tuned model as a folder that its own library loads: whole, or as peft's adapter."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...common.errors import InputError
from ...common.pretrained.base import Tuning
from ...common.pretrained.classifier import Classifier
from ...common.pretrained.libraries import quiet
from ...common.settings import OWN
from ...common.updates.weights import encode, weights_of
from .merging import as_native, head_weights
from .preparation import timm_inputs, transformers_processor, transformers_tokenizer


def write_whole(model: Classifier, tuning: Tuning, folder: Path) -> None:
    own = as_native(model, tuning)
    if tuning.base.library == "transformers":
        with quiet():
            own.save_pretrained(folder)  # Its files may name a layer otherwise than its code does.
    else:
        (folder / "model.safetensors").write_bytes(encode(weights_of(own)))
    _describe(own, model.head_name, tuning, folder)


def write_adapter(model: Classifier, tuning: Tuning, folder: Path) -> None:
    body: Any = model.body
    head, state = model.head_name, body.state_dict()
    # peft finds the head by the end of its name.
    if twin := next((n for n, _ in body.named_modules() if n.endswith(f".{head}")), None):
        raise InputError(f"peft would take {twin} for the head. Use --format safetensors.")
    lora = {n.replace(".default.", "."): t for n, t in state.items() if ".lora_" in n}
    weights = {f"base_model.model.{n}": t for n, t in (lora | head_weights(model)).items()}
    (folder / "adapter_model.safetensors").write_bytes(
        encode({name: tensor.contiguous() for name, tensor in weights.items()})
    )
    replace(
        body.peft_config["default"],
        modules_to_save=[head],
        base_model_name_or_path=None if tuning.name == OWN else tuning.name,
        inference_mode=True,
    ).save_pretrained(folder)
    _describe(as_native(model, tuning), head, tuning, folder)


def _describe(own: Any, head: str, tuning: Tuning, folder: Path) -> None:
    """The layers, the class names, and how inputs are prepared."""
    base, classes = tuning.base, tuning.classes
    if base.library != "transformers":
        config: dict[str, Any] = base.config | {"num_classes": len(classes), "label_names": classes}
        if "num_classes" in (arguments := config.get("model_args", {})):  # timm would prefer it.
            config["model_args"] = arguments | {"num_classes": len(classes)}
        inputs = timm_inputs(tuning) | {"classifier": head}
        if base.library == "timm":
            inputs["first_conv"] = own.pretrained_cfg.get("first_conv")
        else:
            config["library"] = base.library
        _write_json(folder / "config.json", config | {"pretrained_cfg": inputs})
        return
    own.config.id2label = dict(enumerate(classes))
    own.config.label2id = {name: number for number, name in enumerate(classes)}
    own.config.architectures, own.config.dtype = [type(own).__name__], own.dtype
    own.config.save_pretrained(folder)
    if base.tokenizer:
        transformers_tokenizer(base).save_pretrained(folder)
        mode = "cls_token" if base.pooling == "first" else "mean_tokens"
        _write_json(folder / "1_Pooling/config.json", {f"pooling_mode_{mode}": True})
    else:
        _write_json(folder / "preprocessor_config.json", transformers_processor(tuning))


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(f"{json.dumps(content, indent=2)}\n".encode())
