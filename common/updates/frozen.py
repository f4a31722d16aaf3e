from .weights import Frozen, as_base, base_name  # noqa  # shim
