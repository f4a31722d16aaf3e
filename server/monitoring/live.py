from .status import view_of  # noqa  # shim
