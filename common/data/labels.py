from .item_stats import RENUMBER_ADVICE as RENUMBER  # noqa  # shim
from .item_stats import numbering_conflict as clash  # noqa  # shim
from .item_stats import label_groups as strata  # noqa  # shim
from .item_stats import IGNORE_INDEX as IGNORED  # noqa  # shim
