"""The stages of a run, such as training and the final site comparison. Start at round.py."""
