from .model import cache_frozen as keep_frozen  # noqa  # shim
from .model import load_cached_frozen as restore_frozen  # noqa  # shim
