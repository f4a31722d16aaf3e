"""Virtual clients, whose turns are jobs on a pool of workers."""
