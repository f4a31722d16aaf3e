"""How fedloom prepares a pretrained model's inputs, in the words of each library."""

from typing import Any

from ...common.pretrained.base import Base, Tuning, library

BICUBIC = 3  # Pillow's number for it


def tokenizer_of(base: Base) -> Any:
    """It cuts and pads as the run did."""
    tokenizer = library("tokenizers").Tokenizer.from_str(base.tokenizer)
    tokenizer.enable_truncation(base.most_tokens)
    padding = base.config.get("pad_token_id") or 0
    tokenizer.enable_padding(pad_id=padding, pad_token=tokenizer.id_to_token(padding))
    return tokenizer


def transformers_tokenizer(base: Base) -> Any:
    tokenizer = tokenizer_of(base)
    return library("transformers").PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=base.most_tokens,
        model_input_names=["input_ids", "attention_mask"],
        **base.special_tokens,
    )


def transformers_processor(tuning: Tuning) -> dict[str, Any]:
    """Not the base's own kind, which may squash an image or cut off its margin. BiT's can be told
    to take the centre square."""
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": True,
        "do_resize": True,
        "size": {"shortest_edge": tuning.side},
        "resample": BICUBIC,
        "do_center_crop": True,
        "crop_size": {"height": tuning.side, "width": tuning.side},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": tuning.base.mean,
        "image_std": tuning.base.std,
    }


def timm_inputs(tuning: Tuning) -> dict[str, Any]:
    """torchvision has no such file of its own, so it gets the same."""
    return {
        "input_size": [3, tuning.side, tuning.side],
        "fixed_input_size": not tuning.base.takes_any_side,
        "interpolation": "bicubic",
        "crop_pct": 1.0,
        "crop_mode": "center",
        "mean": tuning.base.mean,
        "std": tuning.base.std,
    }
