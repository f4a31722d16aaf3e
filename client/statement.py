from .privacy_statement import describe_sent_data as announcement  # noqa  # shim
from .privacy_statement import site_statement as own_statement  # noqa  # shim
