"""The run folder: the checkpoint, its history, and the results that are derived from them."""
