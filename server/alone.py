from .jobs.comparison import MAX_SITES_SHOWN as MOST_LINES  # noqa  # shim
