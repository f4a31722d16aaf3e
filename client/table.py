from .schema_handler import SchemaHandler as Informant  # noqa  # shim
from .schema_handler import build_schema_handler as informant  # noqa  # shim
