from .result_files import partition_csv  # noqa  # shim
