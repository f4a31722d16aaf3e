from .lookup import find_pretrained as find_base  # noqa  # shim
from .lookup import find_published as named_base  # noqa  # shim
