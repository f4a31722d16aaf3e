from .preflight import preflight_all as try_all  # noqa  # shim
