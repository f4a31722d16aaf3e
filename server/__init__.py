"""The federated learning server. To follow a round, start reading at `jobs/round.py`."""
