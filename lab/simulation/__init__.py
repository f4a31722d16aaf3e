"""Simulation of many clients on one machine or a Ray cluster, by a pool of workers."""
