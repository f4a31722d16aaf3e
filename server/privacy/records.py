from .differential_privacy import RecordDPServer as RecordBudget  # noqa  # shim
