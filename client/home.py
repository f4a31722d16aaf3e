from .state import StateDir as Home  # noqa  # shim
from .state import RunStateDir as Lodging  # noqa  # shim
