from .train_modes import TrainModeSnapshot as Modes  # noqa  # shim
from .train_modes import constant_buffers  # noqa  # shim
