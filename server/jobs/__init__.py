"""The jobs that make up a run. Start reading at round.py."""
