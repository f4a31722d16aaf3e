from .checkpoint import Journal  # noqa  # shim
