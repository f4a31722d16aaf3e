from .client import Client as Seat  # noqa  # shim
