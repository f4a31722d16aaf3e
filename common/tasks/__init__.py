"""Tasks: one class for each kind of data, which loads it, builds the model and scores the model.

Start with `task.py`, the base class, and `registry.py`, which chooses a run's task.
"""
