from .safe_csv import csv_bytes as csv_bytes  # noqa  # shim
from .safe_csv import csv_lines as csv_lines  # noqa  # shim
