from .base_cache import BaseModelCache as Shelf  # noqa  # shim
