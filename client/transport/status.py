from .dial import fetch_health, fetch_snapshot  # noqa  # shim
