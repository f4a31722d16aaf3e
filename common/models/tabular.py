from .builtin import table_model as table_model  # noqa  # shim
