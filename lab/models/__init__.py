"""Using a trained model: its answers for a table, and files for other programs."""
