"""Regressions and boosted trees for tables, fitted from statistics that are summed over sites.

The result is that of fitting on all sites' rows together. Read `method.py` first.
"""
