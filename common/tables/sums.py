from .site_summary import INTEGERS_PER_COLUMN as SIZE  # noqa  # shim
from .site_summary import Moments  # noqa  # shim
from .site_summary import decode_moments as from_sums  # noqa  # shim
from .site_summary import encode_moments as as_sums  # noqa  # shim
