"""Tools for experiments that build on the server and client: simulations, sweeps and reports."""
