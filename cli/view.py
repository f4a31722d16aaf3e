from .progress import run_with_progress as watch  # noqa  # shim
