from .event_summary import EventSummary as Absentees  # noqa  # shim
from .event_summary import describe_never_counted as describe  # noqa  # shim
from .event_summary import describe_preflight_failure as trial_failed  # noqa  # shim
