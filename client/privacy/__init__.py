"""The client's side of each privacy mechanism, and the privacy that a client itself requires.

`setup.py` applies them.
"""
