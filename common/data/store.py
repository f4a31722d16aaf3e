from .image_cache import load_images as load_images  # noqa  # shim
from .image_cache import DecodedImages as Images  # noqa  # shim
from .image_cache import has_local_copy as has_copy  # noqa  # shim
from typing import Any  # noqa
from .image_cache import decode_images  # noqa


def decode(dataset: Any, split: str, files: Any, on_progress: Any, spill: Any = None) -> Images:
    """Call `decode_images`, which does not take the split."""
    return decode_images(dataset, files, on_progress, spill)
