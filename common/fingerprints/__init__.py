"""Fingerprints of a run's code and data, which show whether either has changed.

The server stores one in the checkpoint, and each site stores its own. They are never sent.
"""
