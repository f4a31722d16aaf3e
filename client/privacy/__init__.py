"""A client's half of each privacy mechanism, and its own terms. `setup.py` applies them."""
