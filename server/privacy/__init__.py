"""The server's side of differential privacy and secure aggregation. Start at `setup.py`."""
