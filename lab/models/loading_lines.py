"""The lines of Python that load a pretrained model's export, with no fedloom in them."""

from pathlib import Path

from ...common.pretrained.base import Tuning
from ...common.pretrained.classifier import Classifier
from ...common.pretrained.libraries import torchvision_options
from ...common.settings import OWN
from ...common.settings.model import HUB_NAME, TORCHVISION

UNKNOWN = "BASE"  # A site is not told where the server has its folder.
SAFETENSORS = "from safetensors.torch import load_file"


def whole_lines(tuning: Tuning, out: Path) -> list[str]:
    if tuning.base.library == "transformers":
        lines = [f"model = transformers.{_auto(tuning)}.from_pretrained({str(out)!r})"]
    elif tuning.base.library == "timm":
        lines = [f"model = timm.create_model({f'local-dir:{out}'!r}, pretrained=True).eval()"]
    else:
        lines = [
            SAFETENSORS,
            f"model = {_torchvision(tuning, str(len(tuning.classes)))}.eval()",
            f"model.load_state_dict(load_file({str(out / 'model.safetensors')!r}))",
        ]
    return _shown([f"import {_modules(tuning)}", *lines, *_use(tuning, out)]) + _caveat(tuning)


def adapter_lines(tuning: Tuning, model: Classifier, out: Path) -> list[str]:
    lines = [
        f"import peft, {_modules(tuning)}",
        *_base(tuning, model, out),
        f"model = peft.PeftModel.from_pretrained(base, {str(out)!r}).eval()",
        *_use(tuning, out),
    ]
    note = f"For {UNKNOWN}, write the folder that the server was given as --pretrained."
    return _shown(lines) + [note] * (tuning.name == OWN) + _caveat(tuning)


def onnx_lines(tuning: Tuning, out: Path) -> list[str]:
    session = f"session = onnxruntime.InferenceSession({str(out)!r})"
    if not tuning.base.tokenizer:
        use = "# The classes of images: session.run(['prediction'], {'image': pixels})"
        return _shown(["import onnxruntime", session, use])
    return _shown(
        [
            "import onnxruntime, tokenizers",
            session,
            "notes = session.get_modelmeta().custom_metadata_map",
            "tokenizer = tokenizers.Tokenizer.from_str(notes['tokenizer'])",
            "rows = tokenizer.encode_batch(['A text', 'And another'])",
            "ids, mask = [row.ids for row in rows], [row.attention_mask for row in rows]",
            "print(session.run(['prediction'], {'input_ids': ids, 'attention_mask': mask}))",
        ]
    )


def weights_lines(out: Path) -> list[str]:
    return [
        *_shown([SAFETENSORS, f"weights = load_file({str(out)!r})"]),
        "They have fedloom's names. For a model that its library loads, name a folder as --out.",
    ]


def _base(tuning: Tuning, model: Classifier, out: Path) -> list[str]:
    """The original, with a head of the right size for the adapter to fill."""
    name, classes, head = UNKNOWN if tuning.name == OWN else tuning.name, tuning.classes, model.head
    is_folder = tuning.name == OWN or Path(name).is_dir() or not HUB_NAME.fullmatch(name)
    if tuning.base.library == "transformers":
        return [
            f"config = transformers.AutoConfig.from_pretrained({str(out)!r})",
            f"base = transformers.{_auto(tuning)}.from_pretrained({name!r}, config=config, "
            "ignore_mismatched_sizes=True)",
        ]
    if tuning.base.library == "timm":
        name = f"{'local-dir' if is_folder else 'hf-hub'}:{name}"
        pool = tuning.base.config.get("model_args", {}).get("global_pool")  # It is reset too.
        return [
            f"base = timm.create_model({name!r}, pretrained=True)",
            f"base.reset_classifier({len(classes)}{f', {pool!r}' if pool else ''})",
        ]
    if name.startswith(TORCHVISION) and not is_folder:
        kind = name.removeprefix(TORCHVISION)
        lines = [f"base = torchvision.models.get_model({kind!r}, weights='DEFAULT')"]
        lines += ["base.AuxLogits = None"] * (kind == "inception_v3")  # It has an fc too.
    else:
        size = f"len(weights[{f'{model.head_name}.bias'!r}])"
        lines = [
            SAFETENSORS,
            f"weights = load_file({str(Path(name, 'model.safetensors'))!r})",
            f"base = {_torchvision(tuning, size)}",
            "base.load_state_dict(weights)",
        ]
    layer = f"torch.nn.Linear({head.in_features}, {head.out_features})"
    return ["import torch", *lines, f"base.set_submodule({model.head_name!r}, {layer})"]


def _use(tuning: Tuning, out: Path) -> list[str]:
    """They define `prepare` and `classes`."""
    base, side = tuning.base, tuning.side
    if base.library == "transformers":
        kind, what, call = "ImageProcessor", "an image", "image, return_tensors='pt')).logits"
        if base.tokenizer:
            pooled = "[:, 0]" if base.pooling == "first" else ".mean(1)"
            call = f"text, truncation=True, return_tensors='pt')).logits{pooled}"
            kind, what = "Tokenizer", "one text"
        return [
            f"prepare = transformers.Auto{kind}.from_pretrained({str(out)!r})",
            "classes = model.config.id2label",
            f"# The scores of {what}: model(**prepare({call}",
        ]
    if base.library == "timm":
        prepare = [
            "prepare = timm.data.create_transform("
            "**timm.data.resolve_data_config(config['pretrained_cfg']))"
        ]
    else:
        prepare = [
            "from torchvision import transforms as T",
            f"prepare = T.Compose([T.Resize({side}, T.InterpolationMode.BICUBIC), "
            f"T.CenterCrop({side}), T.ToTensor(), T.Normalize({base.mean}, {base.std})])",
        ]
    return [
        f"config = json.load(open({str(out / 'config.json')!r}))",
        *prepare,
        "classes = config['label_names']",
        "# The scores of an image: model(prepare(image.convert('RGB'))[None])",
    ]


def _caveat(tuning: Tuning) -> list[str]:
    if tuning.read_as in (None, (tuning.side, tuning.side, 3)):
        return []
    assert tuning.read_as
    height, width, channels = tuning.read_as
    return [
        f"The run first made each image {width} by {height} pixels{' and grey' * (channels == 1)}. "
        "Do that too, or use --format onnx, which gives exactly the run's answers."
    ]


def _modules(tuning: Tuning) -> str:
    return name if (name := tuning.base.library) == "transformers" else f"{name}, json"


def _auto(tuning: Tuning) -> str:
    return f"AutoModelFor{'Token' if tuning.base.tokenizer else 'Image'}Classification"


def _torchvision(tuning: Tuning, classes: str) -> str:
    name = tuning.base.config["architecture"]
    options = "".join(f", {key}={value}" for key, value in torchvision_options(name).items())
    return f"torchvision.models.get_model({name!r}, num_classes={classes}{options})"


def _shown(lines: list[str]) -> list[str]:
    return ["To load it:", *(f"  {line}" for line in lines)]
