"""A run's folder on disk: the checkpoint, the result files derived from it, and the event log."""
