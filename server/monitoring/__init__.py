"""Show a run to people: the view that all displays share, its live status and the dashboard."""
