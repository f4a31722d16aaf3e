"""Stored runs: comparing them, drawing them, and using their models."""
