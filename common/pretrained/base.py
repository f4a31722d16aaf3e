from .specs import PretrainedSpec as Base  # noqa  # shim
from .specs import FineTuningSpec as Tuning  # noqa  # shim
from .specs import import_library as library  # noqa  # shim
from .specs import PRETRAINED_FILE as FILE  # noqa  # shim
