from .group import split_names as names_in  # noqa  # shim
from . import TableSettings as TableSettings  # noqa  # shim
