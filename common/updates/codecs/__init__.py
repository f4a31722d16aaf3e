"""Codecs: an update to bytes and back, with both halves in one file."""
