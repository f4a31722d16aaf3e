"""Models for tables that are fitted exactly, from sums over the sites. Read `method.py` first."""
