"""Prepare images for a pretrained model with the processor of the model's own library.

A processor first resizes and crops an image, and then scales its values. fedloom keeps images as
bytes between these two steps, so that they take a quarter of the space and can be augmented. The
library takes the first step as each file is read. The second is one subtraction and one division
for each channel, which the classifier repeats, so that they become part of an ONNX export.
"""

import json
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..data.catalog import Pixels
from ..errors import InputError
from .allow_list import allowed_processor_settings, image_processor_class
from .library_models import quiet_transformers, read_timm_config
from .specs import PretrainedSpec, import_library, one_line_errors

if TYPE_CHECKING:
    from PIL.Image import Image

# These switch off the scaling in transformers' processors. EfficientNet's include_top divides too.
WITHOUT_SCALING = {"do_rescale": False, "do_normalize": False, "include_top": False}
ANY_SIZE_MODEL_TYPES = ("resnet", "convnext", "convnextv2", "regnet", "dinov2")  # In transformers.


@dataclass(frozen=True)
class ProcessorResize:
    """Resizes and crops an RGB image as a pretrained model's processor does. It can be pickled."""

    library: str
    settings: str  # The arguments of the library's processor, as JSON.
    bgr: bool

    @classmethod
    def of(cls, base: PretrainedSpec) -> "ProcessorResize":
        """Return the resize step of a model's image processor. Raise InputError if it is unsafe."""
        settings = allowed_processor_settings(base)
        if base.library == "transformers":
            settings |= WITHOUT_SCALING
        elif base.library == "timm":
            settings |= {"input_size": base.side, "mean": base.mean, "normalize": False}
        else:
            settings["crop_size"] = base.side
        resize = cls(base.library, json.dumps(settings, sort_keys=True), base.bgr)
        with one_line_errors("Cannot build the pretrained model's image processor"):
            _build_transform(resize.library, resize.settings)
        return resize

    def __call__(self, image: "Image") -> Pixels:
        """Return the resized image as bytes, by height, width and RGB channel."""
        pixels: Tensor = _build_transform(self.library, self.settings)(image)
        if self.bgr:
            pixels = pixels.flip(0)
        return pixels.permute(1, 2, 0).to(torch.uint8).numpy()


def scale_images(images: Tensor, base: PretrainedSpec) -> Tensor:
    """Convert a batch of RGB or gray images, with values from 0 to 1, to the model's inputs."""
    if base.bgr:
        images = images.flip(1)
    mean = images.new_tensor(base.mean).view(3, 1, 1)
    std = images.new_tensor(base.std).view(3, 1, 1)
    return (images - mean) / std  # Broadcasting also turns a gray channel into three.


def timm_spec(folder: Path, name: str, config: dict[str, Any]) -> PretrainedSpec:
    """Describe a model in timm's folder format, in which torchvision's models are exported too."""
    library = config.get("library", "timm")
    inputs = read_timm_config(folder)
    channels, side, width = inputs["input_size"]
    if channels != 3 or side != width:
        raise InputError(
            f"{name} takes {channels} channels of {width} by {side} pixels, and fedloom gives it "
            "square images with three. Choose another model, or load it in a --task."
        )
    processor = {}  # A configuration that does not say how to crop gets the center square.
    if library == "timm" and inputs.keys() & {"crop_pct", "crop_mode"}:
        resolved = import_library("timm.data").resolve_data_config(pretrained_cfg=inputs)
        processor = {key: resolved[key] for key in ("interpolation", "crop_pct", "crop_mode")}
    elif "resize_size" in inputs:
        processor = {key: inputs[key] for key in ("interpolation", "resize_size")}
    return PretrainedSpec(
        library=library,
        config={key: config[key] for key in ("architecture", "model_args") if key in config},
        side=side,
        takes_any_side=not inputs.get("fixed_input_size"),
        mean=inputs["mean"],
        std=inputs["std"],
        processor=processor,
        resizing="processor" if processor else "square",
        source=folder,
    )


def torchvision_spec(architecture: str) -> PretrainedSpec:
    """Describe a classifier of torchvision, with the transform of its default weights."""
    transform = import_library("torchvision.models").get_model_weights(architecture).DEFAULT
    transform = transform.transforms()
    return PretrainedSpec(
        library="torchvision",
        config={"architecture": architecture},
        side=transform.crop_size[0],
        takes_any_side=not architecture.startswith(("vit", "maxvit", "inception")),
        mean=transform.mean,
        std=transform.std,
        processor={
            "interpolation": transform.interpolation.value,
            "resize_size": transform.resize_size[0],
        },
        resizing="processor",
        source=architecture,
    )


def transformers_image_spec(
    folder: Path, name: str, config: dict[str, Any], parsed: Any
) -> PretrainedSpec:
    """Measure a transformers model's image preprocessing by running its processor on test images.

    Raises:
        InputError: Unless fedloom's two steps give the same inputs as the processor.
    """
    from PIL import Image

    processor = _load_processor(folder, name, parsed)
    refusal = InputError(
        f"{name}'s {type(processor).__name__} does not turn every image into a square of one "
        "size, and fedloom needs that. Choose another model, or load it in a --task."
    )

    def process(image: Image.Image) -> Tensor:
        output = processor(image, return_tensors="pt")
        if list(output) != ["pixel_values"] or output.pixel_values.shape[:2] != (1, 3):
            raise refusal
        pixels: Tensor = output.pixel_values[0].float()
        return pixels

    flat = [process(Image.new("RGB", (64, 64), color)) for color in ("black", "white", "red")]
    side = flat[0].shape[1]
    black, white, red = (image[:, side // 2, image.shape[2] // 2].double() for image in flat)
    std = 1 / (white - black)
    base = PretrainedSpec(
        library="transformers",
        config=config,
        side=side,
        takes_any_side=parsed.model_type in ANY_SIZE_MODEL_TYPES,
        mean=_without_rounding_error(-black * std, processor.image_mean),
        std=_without_rounding_error(std, processor.image_std),
        bgr=bool(red[2] != black[2]),
        processor=json.loads(processor.to_json_string()),
        resizing="processor",
        source=folder,
    )
    base = base.model_copy(update={"processor": allowed_processor_settings(base)})

    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(90, 150, 3), dtype="u1"))
    expected = process(noise)
    if expected.shape != (3, side, side):
        raise refusal
    resized = torch.from_numpy(ProcessorResize.of(base)(noise)).permute(2, 0, 1)[None]
    if not torch.allclose(scale_images(resized / 255, base)[0], expected, rtol=1e-4, atol=1e-4):
        raise InputError(
            f"fedloom cannot repeat what {name}'s {type(processor).__name__} does to an image. "
            "Choose another model, or load it in a --task."
        )
    return base


def _load_processor(folder: Path, name: str, parsed: Any) -> Any:
    """Load the image processor saved in a model's folder, if its class is on the allow-list."""
    transformers = import_library("transformers")
    try:
        saved, _ = transformers.ImageProcessingMixin.get_image_processor_dict(
            folder, local_files_only=True
        )
    except OSError:
        raise InputError(
            f"{name} has no readable preprocessor_config.json, which says how its images are "
            "prepared. Save the model's image processor into its folder too."
        ) from None
    # Some other processors download a file as they are built.
    if named := saved.get("image_processor_type") or saved.get("feature_extractor_type"):
        image_processor_class(named)
    with quiet_transformers():
        return transformers.AutoImageProcessor.from_pretrained(
            folder, config=parsed, trust_remote_code=False, local_files_only=True
        )


def _without_rounding_error(measured: Tensor, declared: Any) -> Any:
    """Return an image processor's declared normalization values if they match the measured ones.

    Otherwise return the measured values, rounded to six digits.
    """
    if np.shape(declared) == (3,) and np.allclose(measured, declared, rtol=1e-5, atol=1e-6):
        return declared
    return [float(f"{value:.6g}") + 0.0 for value in measured.tolist()]  # -0.0 + 0.0 is 0.0.


@lru_cache(maxsize=4)
def _build_transform(library: str, encoded_settings: str) -> Any:
    """Return a library's function from an image to its resized bytes, with the channels first."""
    settings = json.loads(encoded_settings)
    if library == "transformers":
        processor = image_processor_class(settings["image_processor_type"])(**settings)
        return lambda image: processor(image, return_tensors="pt").pixel_values[0]
    if library == "timm":
        return import_library("timm.data").create_transform(**settings)
    steps = import_library("torchvision.transforms")
    resize = steps.Resize(
        settings["resize_size"], steps.InterpolationMode(settings["interpolation"])
    )
    return steps.Compose([resize, steps.CenterCrop(settings["crop_size"]), steps.PILToTensor()])
