from ..runner import ClientRunner as Worker  # noqa  # shim
from ..runner import ClientOptions as Wishes  # noqa  # shim
from ..runner import has_untimed_task as is_untimed  # noqa  # shim
from ..runner import make_loader as loader_for  # noqa  # shim
