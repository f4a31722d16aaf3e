"""Experiments: a simulated run, its centralised baseline, and sweeps of many."""
