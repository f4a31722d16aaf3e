"""Aggregators: each takes a round's updates one by one, and gives the round's result."""
