from .item_stats import SuspectRow as Suspect  # noqa  # shim
from .item_stats import target_key as target_key  # noqa  # shim
from .item_stats import target_of as target_of  # noqa  # shim
