"""Show a run to people: the data that all displays share, its live status and the dashboard."""
