from .table_metrics import POOLED_METRICS as POOLED  # noqa  # shim
from .table_metrics import TableMetrics as TableScores  # noqa  # shim
