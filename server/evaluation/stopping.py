from .scores import callback_requests_stop as asks_to_stop  # noqa  # shim
from .scores import early_stop_reason as early_stop  # noqa  # shim
