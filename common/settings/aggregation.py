from .methods import ROBUST_AGGREGATORS as ROBUST  # noqa  # shim
