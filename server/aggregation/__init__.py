"""Aggregators, which combine the clients' updates of one round into a single update."""
