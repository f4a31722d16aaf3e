from .image_cache import load_images as load_images  # noqa  # shim
from .image_cache import DecodedImages as Images  # noqa  # shim
from .image_cache import has_local_copy as has_copy  # noqa  # shim
