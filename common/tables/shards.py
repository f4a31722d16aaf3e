from .source import FEATURES_PER_BLOCK as BLOCK_VALUES  # noqa  # shim
from .source import TableSource, TextSource  # noqa  # shim
