from ..common.job import Counted, GlobalState, Row  # noqa  # shim
