from .progress import has_keyboard  # noqa  # shim
from .progress import start_on_enter as heeding_enter  # noqa  # shim
