from .work_items import SpeedProbe as Stopwatch  # noqa  # shim
from .work_items import WorkerData as Material  # noqa  # shim
from .work_items import WorkerSetup as Setup  # noqa  # shim
from .work_items import WorkItem as Job  # noqa  # shim
from .work_items import trainer_for  # noqa  # shim
