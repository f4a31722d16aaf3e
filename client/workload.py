from .handler import RequestHandler as Workload  # noqa  # shim
from .handler import HandlerOutput as Answer  # noqa  # shim
