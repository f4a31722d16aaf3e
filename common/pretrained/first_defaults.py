"""How runs with `defaults_version` 1 prepare images, so that a stored run resumes as it began.

Those runs take the center square of each image. For a model of transformers they read five keys of
the processor's file, and make up any that it lacks. That is wrong for some models, such as
MobileViT, and a new run with these defaults is then refused.
"""

from pathlib import Path
from typing import Any

from .image_inputs import ANY_SIZE_MODEL_TYPES
from .specs import PretrainedSpec
from .text_inputs import read_json

PROCESSOR_KEYS = ("size", "crop_size", "do_normalize", "image_mean", "image_std")


def first_image_spec(folder: Path, config: dict[str, Any], parsed: Any) -> PretrainedSpec:
    """Return the image preprocessing that older runs use for a transformers model.

    Those runs have `defaults_version` 1, and must resume with the same inputs.
    """
    processor = read_json(folder / "preprocessor_config.json")
    size = processor.get("crop_size") or processor.get("size") or getattr(parsed, "image_size", 224)
    normalizes = processor.get("do_normalize", True)
    return PretrainedSpec(
        library="transformers",
        config=config,
        side=min(size.values()) if isinstance(size, dict) else size,
        takes_any_side=parsed.model_type in ANY_SIZE_MODEL_TYPES,
        mean=processor.get("image_mean", [0.5] * 3) if normalizes else (0, 0, 0),
        std=processor.get("image_std", [0.5] * 3) if normalizes else (1, 1, 1),
        processor={key: processor[key] for key in PROCESSOR_KEYS if key in processor},
        source=folder,
    )
