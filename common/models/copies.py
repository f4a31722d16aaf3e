from .deep_copy import ModelCopier as Copier  # noqa  # shim
from .deep_copy import detached_copy as detached  # noqa  # shim
from .deep_copy import copy_model as copied  # noqa  # shim
