"""The Python code that `fedloom export` prints, which loads a pretrained model without fedloom.

Each public function returns the lines to print for one export format. `out` is the exported path.
"""

import json
from pathlib import Path

from ..pretrained.allow_list import allowed_processor_settings
from ..pretrained.classifier import PADDING_ATTRIBUTES, PretrainedClassifier
from ..pretrained.image_inputs import ProcessorResize
from ..pretrained.library_models import torchvision_options
from ..pretrained.specs import FineTuningSpec
from ..settings import CUSTOM
from ..settings.model import HUB_NAME, TORCHVISION

# Printed in place of the server's --pretrained folder, whose path a site is not told.
BASE_PLACEHOLDER = "BASE"
BASE_ADVICE = f"For {BASE_PLACEHOLDER}, write the folder that the server was given as --pretrained."
IMPORT_LOAD_FILE = "from safetensors.torch import load_file"


def model_folder_instructions(tuning: FineTuningSpec, out: Path) -> list[str]:
    """Return the lines that show how to load a whole exported model with its own library."""
    code = [f"import {_modules(tuning)}"]
    if tuning.base.library == "transformers":
        code.append(f"model = transformers.{_auto_class(tuning)}.from_pretrained({str(out)!r})")
        code += _omit_layers_code(tuning, "model")
    elif tuning.base.library == "timm":
        code.append(f"model = timm.create_model({f'local-dir:{out}'!r}, pretrained=True).eval()")
    else:
        code += [
            IMPORT_LOAD_FILE,
            f"model = {_torchvision_call(tuning, str(len(tuning.classes)))}.eval()",
            *_mnasnet_code(tuning, "model"),
            f"model.load_state_dict(load_file({str(out / 'model.safetensors')!r}))",
        ]
    return _code_block(code + _usage_code(tuning, out)) + _resizing_notes(tuning)


def adapter_instructions(
    tuning: FineTuningSpec, model: PretrainedClassifier, out: Path
) -> list[str]:
    """Return the lines that show how to load an exported LoRA adapter with peft."""
    lines = _code_block(
        [
            f"import peft, {_modules(tuning)}",
            *_base_model_code(tuning, model, out),
            f"model = peft.PeftModel.from_pretrained(base, {str(out)!r}).eval()",
            *_mobilenet_code(tuning),
            *_usage_code(tuning, out),
        ]
    )
    if tuning.name == CUSTOM:
        lines.append(BASE_ADVICE)
    return lines + _resizing_notes(tuning)


def chat_instructions(tuning: FineTuningSpec, out: Path, *, is_adapter: bool) -> list[str]:
    """Return the lines that show how an exported language model or adapter answers a prompt."""
    assert tuning.base.chat
    name = BASE_PLACEHOLDER if tuning.name == CUSTOM else tuning.name
    load = "transformers.AutoModelForCausalLM.from_pretrained"
    if is_adapter:
        code = [
            "import peft, transformers",
            f"base = {load}({name!r}, dtype='float32')",
            f"model = peft.PeftModel.from_pretrained(base, {str(out)!r})",
        ]
    else:
        code = ["import transformers", f"model = {load}({str(out)!r})"]
    lines = _code_block(
        [
            *code,
            f"tokenizer = transformers.AutoTokenizer.from_pretrained({str(out)!r})",
            "chat = [{'role': 'user', 'content': 'Hello'}]",
            "inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, "
            "return_tensors='pt')",
            "output = model.generate(**inputs, max_new_tokens=100, do_sample=False, "
            f"eos_token_id={list(tuning.base.chat.stop_tokens)})",
            "print(tokenizer.decode(output[0, inputs['input_ids'].shape[1]:], "
            "skip_special_tokens=True))",
        ]
    )
    return [*lines, BASE_ADVICE] if is_adapter and tuning.name == CUSTOM else lines


def own_adapter_instructions(out: Path) -> list[str]:
    """Return the lines that show how to load the adapter of a user's own peft model."""
    return [
        *_code_block(
            ["import peft", f"model = peft.PeftModel.from_pretrained(base, {str(out)!r})"]
        ),
        "base is the model that your code passes to peft, with the same weights.",
    ]


def image_onnx_instructions(tuning: FineTuningSpec, out: Path) -> list[str]:
    """Return the lines that show how to run an exported image classifier in onnxruntime."""
    code = ["import onnxruntime", f"session = onnxruntime.InferenceSession({str(out)!r})"]
    if tuning.base.resizing == "processor":
        code += _resize_code(tuning)
    return _code_block(
        [*code, "# The classes of images: session.run(['prediction'], {'image': pixels})"]
    )


def text_onnx_instructions(out: Path) -> list[str]:
    """Return the lines that show how to run an exported text classifier in onnxruntime."""
    return _code_block(
        [
            "import onnxruntime, tokenizers",
            f"session = onnxruntime.InferenceSession({str(out)!r})",
            "notes = session.get_modelmeta().custom_metadata_map",
            "tokenizer = tokenizers.Tokenizer.from_str(notes['tokenizer'])",
            "rows = tokenizer.encode_batch(['A text', 'And another'])",
            "ids, mask = [row.ids for row in rows], [row.attention_mask for row in rows]",
            "print(session.run(['prediction'], {'input_ids': ids, 'attention_mask': mask}))",
        ]
    )


def weights_file_instructions(out: Path) -> list[str]:
    """Return the lines that show how to read a pretrained model's weights from one file."""
    return [
        *_code_block([IMPORT_LOAD_FILE, f"weights = load_file({str(out)!r})"]),
        "They have fedloom's names. For a model that its library loads, name a folder as --out.",
    ]


def _base_model_code(tuning: FineTuningSpec, model: PretrainedClassifier, out: Path) -> list[str]:
    """Return example code that loads the pretrained model to which a LoRA adapter is applied.

    The code names the model `base`, and gives it a classification head for the run's classes.
    """
    name = BASE_PLACEHOLDER if tuning.name == CUSTOM else tuning.name
    is_folder = tuning.name == CUSTOM or Path(name).is_dir() or not HUB_NAME.fullmatch(name)
    if tuning.base.library == "transformers":
        return [
            f"config = transformers.AutoConfig.from_pretrained({str(out)!r})",
            f"base = transformers.{_auto_class(tuning)}.from_pretrained({name!r}, config=config, "
            "ignore_mismatched_sizes=True)",
            *_omit_layers_code(tuning, "base"),
        ]

    if tuning.base.library == "timm":
        source = f"local-dir:{name}" if is_folder else f"hf-hub:{name}"
        arguments = str(len(tuning.classes))
        # reset_classifier() also resets the pooling, so a model's own choice has to be repeated.
        if pooling := tuning.base.config.get("model_args", {}).get("global_pool"):
            arguments += f", {pooling!r}"
        return [
            f"base = timm.create_model({source!r}, pretrained=True)",
            f"base.reset_classifier({arguments})",
        ]

    code, load = ["import torch"], []
    if name.startswith(TORCHVISION) and not is_folder:
        architecture = name.removeprefix(TORCHVISION)
        code.append(f"base = torchvision.models.get_model({architecture!r}, weights='DEFAULT')")
        if architecture == "inception_v3":  # peft would mistake AuxLogits.fc for the head.
            code.append("base.AuxLogits = None")
    else:
        bias_name = f"{model.head_name}.bias"
        code += [
            IMPORT_LOAD_FILE,
            f"weights = load_file({str(Path(name, 'model.safetensors'))!r})",
            f"base = {_torchvision_call(tuning, f'len(weights[{bias_name!r}])')}",
        ]
        load = ["base.load_state_dict(weights)"]
    code += [*_mnasnet_code(tuning, "base"), *load]
    head = f"torch.nn.Linear({model.head.in_features}, {model.head.out_features})"
    return [*code, f"base.set_submodule({model.head_name!r}, {head})"]


def _usage_code(tuning: FineTuningSpec, out: Path) -> list[str]:
    """Return example code that defines an exported model's preprocessing and class names.

    The code calls them `prepare` and `classes`, and has a comment on how to call the model.
    """
    base = tuning.base
    if base.library == "transformers":
        if base.tokenizer:
            processor = "AutoTokenizer"
            pooling = "[:, 0]" if base.pooling == "first" else ".mean(1)"
            call = f"model(**prepare(text, truncation=True, return_tensors='pt')).logits{pooling}"
            comment = f"# The scores of one text: {call}"
        else:
            processor = "AutoImageProcessor"
            scores = "[0]" if base.config["model_type"] == "pp_lcnet" else ".logits"
            call = f"model(**prepare(image, return_tensors='pt')){scores}"
            comment = f"# The scores of an image: {call}"
        return [
            f"prepare = transformers.{processor}.from_pretrained({str(out)!r})",
            "classes = model.config.id2label",
            comment,
        ]

    if base.library == "timm":
        prepare = [
            "prepare = timm.data.create_transform("
            "**timm.data.resolve_data_config(config['pretrained_cfg']))"
        ]
    else:
        prepare = [
            "from torchvision import transforms as T",
            f"prepare = T.Compose([{_torchvision_resize_code(tuning)}, T.ToTensor(), "
            f"T.Normalize({base.mean}, {base.std})])",
        ]
    return [
        f"config = json.load(open({str(out / 'config.json')!r}))",
        *prepare,
        "classes = config['label_names']",
        "# The scores of an image: model(prepare(image.convert('RGB'))[None])",
    ]


def _resize_code(tuning: FineTuningSpec) -> list[str]:
    """Return example code that resizes and crops an image as a pretrained model expects.

    The code leaves the pixels as integers from 0 to 255, and does not normalize them.
    """
    base = tuning.base
    settings = json.loads(ProcessorResize.of(base).settings)
    resized = "resize(image.convert('RGB'))"
    if base.library == "transformers":
        processor = settings.pop("image_processor_type")
        code = ["import transformers", f"resize = transformers.{processor}(**{settings})"]
        resized += ".pixel_values[0].flip(0)" if base.bgr else ".pixel_values[0]"
    elif base.library == "timm":
        code = ["import timm", f"resize = timm.data.create_transform(**{settings})"]
    else:
        steps = f"{_torchvision_resize_code(tuning)}, T.PILToTensor()"
        code = ["from torchvision import transforms as T", f"resize = T.Compose([{steps}])"]
    channels = "[..., :1]" if tuning.read_as and tuning.read_as[2] == 1 else ""
    return [*code, f"# The pixels of an image: {resized}.permute(1, 2, 0)[None].numpy(){channels}"]


def _torchvision_resize_code(tuning: FineTuningSpec) -> str:
    """Return the code of the two torchvision transforms that resize and crop as the run did."""
    size, interpolation = tuning.side, "bicubic"
    if tuning.base.resizing == "processor":
        settings = allowed_processor_settings(tuning.base)
        size, interpolation = settings["resize_size"], settings["interpolation"]
    resize = f"T.Resize({size!r}, T.InterpolationMode({interpolation!r}))"
    return f"{resize}, T.CenterCrop({tuning.side})"


def _omit_layers_code(tuning: FineTuningSpec, model: str) -> list[str]:
    """Return example code that removes unused layers from a transformers token classifier.

    A pretrained model that was saved without a head has no weights for these layers, so fedloom
    trained without them. The code replaces each with `torch.nn.Identity`.
    """
    names = tuning.base.omitted_layers
    code = [f"{model}.set_submodule({name!r}, torch.nn.Identity())" for name in names]
    return ["import torch", *code] if code else []


def _mnasnet_code(tuning: FineTuningSpec, model: str) -> list[str]:
    """Return example code that turns off the version check of torchvision's MNASNet.

    MNASNet refuses a state_dict without a version number, and exported weights have none. For any
    other model, the result is empty.
    """
    base = tuning.base
    if base.library == "torchvision" and base.config["architecture"].startswith("mnasnet"):
        return [f"{model}._load_from_state_dict = lambda *_: None  # Skip its version check."]
    return []


def _mobilenet_code(tuning: FineTuningSpec) -> list[str]:
    """Return example code that makes a transformers MobileNet work with a LoRA adapter.

    MobileNet computes its padding from attributes of its convolutions, which peft's wrappers lack.
    The code copies those attributes to the wrappers. For any other model, the result is empty.
    """
    if tuning.base.config.get("model_type") not in ("mobilenet_v1", "mobilenet_v2"):
        return []
    return [
        "for layer in [each for each in model.modules() if hasattr(each, 'base_layer')]:",
        f"    for key in {PADDING_ATTRIBUTES}:",
        "        setattr(layer, key, getattr(layer.base_layer, key))",
    ]


def _resizing_notes(tuning: FineTuningSpec) -> list[str]:
    """Return a warning if the run read its images in another shape than the model takes."""
    if not tuning.read_as or tuning.read_as == (tuning.side, tuning.side, 3):
        return []
    height, width, channels = tuning.read_as
    form = f"{width} by {height} pixels"
    if channels == 1:
        form += " and grey"
    return [
        f"The run first made each image {form}. Do that too, or use --format onnx, which gives "
        "exactly the run's answers."
    ]


def _modules(tuning: FineTuningSpec) -> str:
    """Return the modules that the example code for loading an exported model has to import."""
    library = tuning.base.library
    return library if library == "transformers" else f"{library}, json"


def _auto_class(tuning: FineTuningSpec) -> str:
    """Return the name of the transformers class that loads the exported model."""
    if tuning.base.tokenizer:
        return "AutoModelForTokenClassification"
    return "AutoModelForImageClassification"


def _torchvision_call(tuning: FineTuningSpec, num_classes: str) -> str:
    """Return a Python expression that builds the torchvision model with untrained weights."""
    name = tuning.base.config["architecture"]
    options = "".join(f", {key}={value}" for key, value in torchvision_options(name).items())
    return f"torchvision.models.get_model({name!r}, num_classes={num_classes}{options})"


def _code_block(code: list[str]) -> list[str]:
    return ["To load it:", *(f"  {line}" for line in code)]
