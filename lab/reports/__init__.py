"""Reports on stored runs: the summary table, the plots and the HTML page."""
