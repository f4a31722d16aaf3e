"""The description of a table's columns by site, pooled and by outcome, for `--describe`."""
