"""The privacy code that the server and the clients share. Read `mechanisms.py` first."""
