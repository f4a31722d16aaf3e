from .run_settings import resolve_settings as with_task  # noqa  # shim
