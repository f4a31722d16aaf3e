from .containers import visits_each_row_once as is_plain  # noqa  # shim
