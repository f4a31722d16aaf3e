"""The server's half of each privacy mechanism. `setup.py` applies them to a run."""
