"""The server's halves of differential privacy and secure aggregation, and what a run may show."""
