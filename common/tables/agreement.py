from .schema_agreement import draft_schema as draft  # noqa  # shim
from .schema_agreement import schema_from_summaries as agree  # noqa  # shim
