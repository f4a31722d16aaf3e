from .site_summary import SiteSummary as Profile  # noqa  # shim
from .table import as_categories, is_present  # noqa  # shim
from .table import require_column as key_in  # noqa  # shim
