from .metrics import MAX_METRICS as MOST_FIGURES  # noqa  # shim
from .metrics import is_metric_name as is_name  # noqa  # shim
