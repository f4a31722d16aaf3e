from .schedule import PowerOfChoice  # noqa  # shim
