from ...server.monitoring.view import RunView as StoredRun  # noqa  # shim
from .runs import FAILURE_FILE as FAILURE  # noqa  # shim
from .runs import experiment_labels as labels  # noqa  # shim
from ..inference.load import find_runs  # noqa  # shim
from .runs import read_run  # noqa  # shim
from .runs import record_failure as note_failure  # noqa  # shim
