"""Summary statistics of a table's columns for `--describe`: by site, overall and by class."""
