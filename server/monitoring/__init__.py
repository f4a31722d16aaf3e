"""Watching a run: its status, and the dashboard."""
