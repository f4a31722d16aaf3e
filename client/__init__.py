"""The client. To follow a round, start reading at `handler.py`, and then `trainer.py`."""
